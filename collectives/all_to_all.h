#pragma once

#include "collectives/executor.h"

namespace lockstep {

// A caller's own exchange, which all ranks make together. The bytes for and from each rank lie one
// after the other. In device memory it may queue its work on the stream; else it blocks.
struct AllToAll {
  std::function<void(ConstBytes send, std::span<const size_t> send_bytes, Bytes receive,
                     std::span<const size_t> receive_bytes, Stream& stream)>
      call;
  Memory memory = Memory::kHost;
};

// Reductions wait until `finish`, and then go through their rounds side by side. The messages of a
// round share one exchange, so many small tensors cost no more round trips than one. Large ones go
// in batches, so that the buffers stay below 160 MiB.
std::unique_ptr<Allreduce> make_all_to_all_engine(const RankInfo& self, Device& device,
                                                  Stream& stream, AllToAll exchange);

}  // namespace lockstep
