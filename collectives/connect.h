#pragma once

#include <memory>
#include <string>

#include "collectives/allreduce.h"
#include "collectives/world.h"
#include "ops/device.h"

namespace lockstep {

// What moves the bytes. It changes no bit.
enum class Carrier { kAuto, kMpi, kNccl };

inline constexpr std::array<Named<Carrier>, 3> kCarriers{
    {{"auto", Carrier::kAuto}, {"mpi", Carrier::kMpi}, {"nccl", Carrier::kNccl}}};

struct Connection {
  std::unique_ptr<Allreduce> allreduce;
  std::string transport;  // In words.
};

// Joins all ranks. Every rank calls it. NCCL must be asked for by name.
Connection connect(const World& world, Device& device, Stream& stream, Algorithm algorithm,
                   Carrier carrier);

}  // namespace lockstep
