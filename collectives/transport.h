#pragma once

#include <span>

#include "ops/base/types.h"

namespace lockstep {

struct Message {
  int peer;
  Bytes bytes;
};

// Moves bytes within a group of ranks without blocking, in the order of one stream.
//
// Exchanges run on numbered lanes, one at a time on each. Between two ranks, the messages of a lane
// match in the order posted.
class Transport {
 public:
  virtual ~Transport() = default;

  // The sends take what the stream's work so far leaves in their bytes.
  virtual void post(int lane, std::span<const Message> sends,
                    std::span<const Message> receives) = 0;

  // True once later work on the stream may read the received bytes and overwrite the sent ones.
  virtual bool complete(int lane) = 0;
};

}  // namespace lockstep
