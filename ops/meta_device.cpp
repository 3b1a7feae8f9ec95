#include "ops/meta_device.h"

namespace lockstep {
namespace {

class RecordingStream : public Stream {
 public:
  explicit RecordingStream(std::vector<Op>& ops) : ops_(ops) {}

  void run(const Op& op) override {
    if (std::holds_alternative<ops::Matmul>(op) || std::holds_alternative<ops::Convolve>(op) ||
        std::holds_alternative<ops::Attention>(op))
      ops_.push_back(op);
  }
  void record(Event& /*event*/) override {}
  void wait(Event& /*event*/) override {}
  void synchronize() override {}

 private:
  std::vector<Op>& ops_;
};

}  // namespace

Index MetaDevice::allocated(Memory memory) const {
  Index bytes = 0;
  for (const auto& [pointer, allocation] : allocations_)
    bytes += allocation.first == memory ? allocation.second : 0;
  return bytes;
}

std::unique_ptr<Stream> MetaDevice::make_stream(Priority /*priority*/) {
  return std::make_unique<RecordingStream>(ops_);
}

void* MetaDevice::allocate(Index bytes, Memory memory) {
  constexpr Index kAlignment = 256;                        // As cudaMalloc's.
  auto* pointer = reinterpret_cast<void*>(next_address_);  // NOLINT(performance-no-int-to-ptr)
  if (memory == Memory::kHost) pointer = operator new(bytes);
  next_address_ += round_up(bytes, kAlignment);
  allocations_[pointer] = {memory, bytes};
  return pointer;
}

void MetaDevice::release(void* pointer, Memory memory) noexcept {
  allocations_.erase(pointer);
  if (memory == Memory::kHost) operator delete(pointer);
}

}  // namespace lockstep
