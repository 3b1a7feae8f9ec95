#pragma once

#include <memory>
#include <string>

#include "collectives/allreduce.h"
#include "collectives/world.h"
#include "ops/device.h"

namespace lockstep {

// What moves the bytes. It changes no bit.
enum class Backend { kAuto, kMpi, kNccl };

inline constexpr std::array<Named<Backend>, 3> kBackends{
    {{"auto", Backend::kAuto}, {"mpi", Backend::kMpi}, {"nccl", Backend::kNccl}}};

struct Connection {
  std::unique_ptr<Allreduce> allreduce;
  std::string transport;  // In words.
};

// Joins all ranks. Every rank calls it. NCCL must be asked for by name.
Connection connect(const World& world, Device& device, Stream& stream, Algorithm algorithm,
                   Backend backend);

}  // namespace lockstep
