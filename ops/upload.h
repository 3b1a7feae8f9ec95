#pragma once

#include <vector>

#include "ops/buffer.h"

namespace lockstep {

// Copies small per-batch arrays to the device through pinned memory, without blocking.
template <class T>
class Upload {
 public:
  Upload() = default;
  Upload(Device& device, Index capacity)
      : pinned_(device, capacity),
        on_device_(device, device.is_host() ? 0 : capacity),
        copied_(device.make_event()) {}

  // The result is valid for work that is queued on the stream before the next call.
  std::span<const T> send(Stream& stream, std::span<const T> values) {
    copied_->synchronize();
    const std::span<T> staged = pinned_.first(std::ssize(values));
    std::copy(values.begin(), values.end(), staged.begin());
    if (on_device_.size() == 0) return staged;
    stream.copy(staged, on_device_.span());
    stream.record(*copied_);
    return on_device_.first(std::ssize(values));
  }

 private:
  HostBuffer<T> pinned_;
  Buffer<T> on_device_;
  std::unique_ptr<Event> copied_;
};

}  // namespace lockstep
