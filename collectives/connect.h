#pragma once

#include <memory>
#include <string>

#include "collectives/allreduce.h"
#include "collectives/world.h"
#include "ops/device.h"

namespace lockstep {

struct Connection {
  std::unique_ptr<Allreduce> allreduce;
  std::string transport;  // In words.
};

// Joins all ranks by the best transport for their device. Every rank calls it.
Connection connect(const World& world, Device& device, Stream& stream, Algorithm algorithm);

}  // namespace lockstep
