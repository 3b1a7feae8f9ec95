#pragma once

#include <functional>
#include <memory>

#include "collectives/executor.h"

namespace lockstep {

// Gives each rank a part of zeroed memory that all can see, or nothing. All ranks call it together.
using MakeWindow = std::function<std::vector<Bytes>(Index bytes_each)>;

Index longest_shared_segment(Codec codec);

// `direct` and the gathers for CPU ranks of one machine, with the same bits: an owner reads the
// others' values where they lie. Other methods, and all if there is no window, go to `fallback`.
std::unique_ptr<Allreduce> make_shared_allreduce(const RankInfo& self, Stream& stream,
                                                 MakeWindow make_window,
                                                 std::unique_ptr<Allreduce> fallback);

}  // namespace lockstep
