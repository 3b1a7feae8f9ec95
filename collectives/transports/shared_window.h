#pragma once

#include <memory>
#include <vector>

#include "collectives/world.h"

namespace lockstep {

// Memory of which each rank has a part, and sees all parts. The ranks must be on one machine.
// It starts as zeros, and lasts until MPI ends. Empty if the machine has too little shared memory.
std::vector<Bytes> make_shared_window(const World& world, Index bytes_each);

}  // namespace lockstep
