#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "ops/cpu/kernels.h"
#include "ops/cpu/scratch.h"

namespace lockstep::ops::cpu {

// Convolutions by oneDNN. Its own threading would change bits, so each task is a tile of a few
// samples on one thread. Where oneDNN prefers other layouts, a tile goes there and back in the
// cache.
class Convolver {
 public:
  void convolve(ThreadPool& pool, const Convolve& op);

 private:
  class Port;
  struct Plan;

  const Plan& plan_for(const Convolve& op, Index samples);

  std::map<std::tuple<Convolve::Kind, Window, Index, Index>, std::shared_ptr<Plan>> plans_;
  Scratch mirrored_;
  Scratch weights_;
};

}  // namespace lockstep::ops::cpu
