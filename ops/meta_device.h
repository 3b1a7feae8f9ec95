#pragma once

#include <map>

#include "ops/device.h"

namespace lockstep {

// Stands in for a device, as PyTorch's meta device does. It counts the memory that it is asked for
// and hands out addresses with nothing behind them, and its streams note ops and run none. Host
// memory is real, since callers write to it.
class MetaDevice : public Device {
 public:
  explicit MetaDevice(const Device& real) : real_(real) {}

  Index allocated(Memory memory) const;
  // The products, convolutions and attention that its streams were given.
  const std::vector<Op>& library_ops() const { return ops_; }

  std::string model() const override { return real_.model(); }
  std::string description() const override { return real_.description(); }
  bool is_host() const override { return real_.is_host(); }
  bool is_meta() const override { return true; }
  bool multiplies(DType type) const override { return real_.multiplies(type); }
  Index available_bytes() const override { return real_.available_bytes(); }
  std::unique_ptr<Stream> make_stream(Priority priority = Priority::kNormal) override;
  std::unique_ptr<Event> make_event() override { return std::make_unique<ReachedEvent>(); }
  void* allocate(Index bytes, Memory memory) override;
  void release(void* pointer, Memory memory) noexcept override;

 private:
  const Device& real_;
  std::map<void*, std::pair<Memory, Index>> allocations_;
  std::uintptr_t next_address_ = std::uintptr_t{1} << 60;
  std::vector<Op> ops_;
};

}  // namespace lockstep
