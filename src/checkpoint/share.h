#pragma once

#include "collectives/world.h"
#include "io/checkpoint.h"

namespace lockstep {

// Gives every rank the leader's checkpoint, so that no other needs to see the file.
void share_checkpoint(const World& world, io::Checkpoint& checkpoint);

io::Checkpoint read_shared_checkpoint(const World& world, const io::Path& path);

}  // namespace lockstep
