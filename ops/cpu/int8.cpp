#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include "ops/cpu/kernels.h"
#include "ops/cpu/patches.h"
#include "ops/cpu/scratch.h"
#include "ops/error.h"

namespace lockstep::ops::cpu {
namespace {

constexpr Index kTilePixels = 256;

using Codes = std::span<std::uint8_t>;

bool convolve_samples(const Int8Convolve& op, Range samples) {
  thread_local std::array<Scratch, 3> room;
  const Window& window = op.window;
  const Index filters = std::ssize(op.scales);
  const Index size = window.pixels_in() * window.channels;
  const Codes images = room[0].take<std::uint8_t>(samples.size() * size);
  std::ranges::transform(slice(op.images, {samples.begin * size, samples.end * size}),
                         images.begin(), [code = op.code](float value) { return code.of(value); });
  const Index pixels = samples.size() * window.pixels_out();
  const Index tiles = ceil_div(pixels, kTilePixels);
  omp_set_num_threads(1);
  for (Index tile = 0; tile < tiles; ++tile) {
    const Range some = piece_of({0, pixels}, tile, tiles);
    const Codes patches = room[1].take<std::uint8_t>(some.size() * window.patch());
    write_patches<std::uint8_t>(window, images.data(), some, op.code.zero, patches);
    const std::span<std::int32_t> sums = room[2].take<std::int32_t>(some.size() * filters);
    const std::int32_t no_offset = 0;
    if (dnnl_gemm_u8s8s32('N', 'N', 'F', some.size(), filters, window.patch(), 1, patches.data(),
                          window.patch(), op.code.zero, op.weights.data(), filters, 0, 0,
                          sums.data(), filters, &no_offset) != dnnl_success)
      return false;
    float* out = &op.out[(samples.begin * window.pixels_out() + some.begin) * filters];
    for (Index start = 0; start < std::ssize(sums); start += filters) {
      for (Index i = 0; i < filters; ++i)
        out[start + i] = static_cast<float>(sums[start + i]) * op.scales[i];
    }
  }
  return true;
}

}  // namespace

void run(ThreadPool& pool, const Int8Convolve& op) {
  if (uses_plain_kernels()) {
    for (Index place = 0; place < std::ssize(op.out); ++place) op.out[place] = op.at(place);
    return;
  }
  const Index samples = std::ssize(op.out) / std::ssize(op.scales) / op.window.pixels_out();
  const Index tile =
      std::clamp<Index>(kTilePixels / op.window.pixels_out(), 1, ceil_div(samples, pool.threads()));
  std::atomic<bool> failed = false;
  pool.for_tiles(samples, tile, [&](Range some) {
    if (!convolve_samples(op, some)) failed = true;
  });
  if (failed)
    fail("oneDNN could not multiply bytes by [{}, {}] weights.", op.window.patch(),
         op.scales.size());
}

}  // namespace lockstep::ops::cpu
