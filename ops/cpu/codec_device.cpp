#include "ops/codec_device.h"

#include <cstdlib>

#include "ops/base/error.h"
#include "ops/cpu/kernels.h"

namespace lockstep {
namespace {

class HostEvent : public Event {
 public:
  bool reached() override { return true; }
  void synchronize() override {}
};

// It works on the calling thread alone, since the caller's program has its own use for the cores.
class HostCodecStream : public Stream {
 public:
  void run(const Op& op) override {
    if (const auto* copy = std::get_if<ops::Copy>(&op)) {
      std::ranges::copy(copy->from, copy->to.begin());
    } else if (const auto* encode = std::get_if<ops::Encode>(&op)) {
      ops::cpu::run(pool_, *encode);
    } else {
      ops::cpu::run(pool_, std::get<ops::DecodeSum>(op));
    }
  }
  void record(Event& /*event*/) override {}
  void wait(Event& /*event*/) override {}
  void synchronize() override {}

 private:
  ops::cpu::ThreadPool pool_{1};
};

class HostCodecDevice : public CodecDevice {
 public:
  bool is_host() const override { return true; }
  std::unique_ptr<Stream> make_stream(Priority /*priority*/) override { return enter(nullptr); }
  std::unique_ptr<Event> make_event() override { return std::make_unique<HostEvent>(); }
  std::unique_ptr<Stream> enter(void* /*stream*/) override {
    return std::make_unique<HostCodecStream>();
  }
  void* handle_of(Stream& /*stream*/) const override { return nullptr; }

  void* allocate(Index bytes, Memory /*memory*/) override {
    constexpr Index kCacheLine = 64;
    void* pointer = std::aligned_alloc(kCacheLine, round_up(bytes, kCacheLine));
    if (pointer == nullptr) throw std::bad_alloc();
    return pointer;
  }
  void release(void* pointer, Memory /*memory*/) noexcept override { std::free(pointer); }
};

}  // namespace

std::unique_ptr<CodecDevice> make_cpu_codec_device() { return std::make_unique<HostCodecDevice>(); }

#ifndef LOCKSTEP_CUDA_CODECS
std::unique_ptr<CodecDevice> make_cuda_codec_device(int /*ordinal*/) {
  refuse("this build of Lockstep has no CUDA codecs. Build it again where nvcc is on the PATH.");
}
#endif

}  // namespace lockstep
