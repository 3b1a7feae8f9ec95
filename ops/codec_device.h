#pragma once

#include "ops/device.h"

namespace lockstep {

// A device for liblockstep. Its streams run only copies and the codecs, so it needs neither oneDNN
// nor cuBLAS.
class CodecDevice : public Device {
 public:
  std::string model() const override { return is_host() ? "CPU" : "GPU"; }
  std::string description() const override { return model(); }
  Index available_bytes() const override { return 0; }

  // Makes this the calling thread's device, and wraps a cudaStream_t that the caller owns.
  virtual std::unique_ptr<Stream> enter(void* stream) = 0;
  virtual void* handle_of(Stream& stream) const = 0;
};

std::unique_ptr<CodecDevice> make_cpu_codec_device();
std::unique_ptr<CodecDevice> make_cuda_codec_device(int ordinal);

}  // namespace lockstep
