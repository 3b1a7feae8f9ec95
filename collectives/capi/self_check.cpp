#include "collectives/capi/self_check.h"

#include "collectives/method.h"
#include "ops/base/error.h"
#include "ops/buffer.h"
#include "ops/codec_device.h"

namespace lockstep {
namespace {

// The encoded bytes, followed by those of the values plus twice their decoded form.
std::vector<std::byte> round_trip(Device& device, Codec codec, const std::vector<float>& values) {
  const std::unique_ptr<Stream> stream = device.make_stream();
  const Buffer<float> input(device, std::ssize(values));
  const Buffer<float> sum(device, input.size());
  const Buffer<std::byte> wire(device, encoded_bytes(codec, input.size()));
  stream->copy(values, input.span());
  stream->run(ops::Encode{codec, input.span(), wire.span(), Key(1)});
  const ops::Encoded term{wire.span().data(), Key(1)};
  stream->run(ops::DecodeSum{codec, input.span(), {term, term}, 2, sum.span()});
  std::vector<std::byte> bytes = read_back(*stream, wire.span());
  std::ranges::copy(read_back(*stream, std::as_bytes(sum.span())), std::back_inserter(bytes));
  return bytes;
}

}  // namespace

void check_codecs(Device& device) {
  std::vector<float> values(9 * kBlock + 77);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = (Key(2).uniform(i) - 0.5F) * static_cast<float>(i - i % kBlock);
  const std::unique_ptr<Device> cpu = make_cpu_codec_device();
  for (const auto& [name, codec] : kCodecs) {
    if (round_trip(device, codec, values) != round_trip(*cpu, codec, values))
      fail("this GPU's {} codec gives other bits than the CPU's, so its results cannot be trusted.",
           name);
  }
}

}  // namespace lockstep
