#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include "ops/base/error.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/patches.h"
#include "ops/cpu/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/int8.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<FloatTag> kSums;

using Codes = std::span<std::uint8_t>;

void write_codes(const ByteCode code, ConstFloats values, Codes codes) {
  constexpr hn::Rebind<std::uint8_t, FloatTag> kBytes;
  Index i = 0;
  for (; i + kLanes <= std::ssize(values); i += kLanes) {
    const Real exact =
        Whole{i}.load(values.data()) * code.per_step + (static_cast<float>(code.zero) + 0.5F);
    const Real above = larger(0.0F, exact);
    const Real inside = select(above < 255.0F, above, 255.0F);
    hn::StoreU(hn::DemoteTo(kBytes, hn::ConvertTo(kSums, inside.v)), kBytes, &codes[i]);
  }
  for (; i < std::ssize(values); ++i) codes[i] = static_cast<std::uint8_t>(code.of(values[i]));
}

void scale_sums(const std::int32_t* sums, ConstFloats scales, float* out) {
  Index i = 0;
  for (; i + kLanes <= std::ssize(scales); i += kLanes)
    Whole{i}.store(out, Real(hn::ConvertTo(kFloats, hn::LoadU(kSums, sums + i))) *
                            Whole{i}.load(scales.data()));
  for (; i < std::ssize(scales); ++i) out[i] = static_cast<float>(sums[i]) * scales[i];
}

bool convolve_samples(const Int8Convolve& op, Range samples) {
  thread_local std::array<Scratch, 3> scratch;
  const Window& window = op.window;
  const Index filters = op.scales.size();
  const Index size = window.pixels_in() * window.channels;
  const Codes images = scratch[0].take<std::uint8_t>(samples.size() * size);
  write_codes(op.code, ConstFloats(op.images.get<float>() + samples.begin * size, images.size()),
              images);
  const Index pixels = samples.size() * window.pixels_out();
  const Index tiles = ceil_div(pixels, kInt8TilePixels);
  omp_set_num_threads(1);
  for (Index tile = 0; tile < tiles; ++tile) {
    const Range some = piece_of({0, pixels}, tile, tiles);
    const Codes patches = scratch[1].take<std::uint8_t>(some.size() * window.patch());
    write_patches<std::uint8_t>(window, images.data(), some, op.code.zero, patches);
    const std::span<std::int32_t> sums = scratch[2].take<std::int32_t>(some.size() * filters);
    const std::int32_t no_offset = 0;
    if (dnnl_gemm_u8s8s32('N', 'N', 'F', some.size(), filters, window.patch(), 1, patches.data(),
                          window.patch(), op.code.zero, op.weights.data(), filters, 0, 0,
                          sums.data(), filters, &no_offset) != dnnl_success)
      return false;
    float* out = op.out.get<float>() + (samples.begin * window.pixels_out() + some.begin) * filters;
    for (Index start = 0; start < std::ssize(sums); start += filters)
      scale_sums(&sums[start], ConstFloats(op.scales.get<float>(), filters), out + start);
  }
  return true;
}

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {

HWY_EXPORT(convolve_samples);

void run(ThreadPool& pool, const Int8Convolve& op) {
  if (uses_plain_kernels()) {
    for (Index i = 0; i < op.out.size(); ++i) op.out.get<float>()[i] = op.at(i);
    return;
  }
  const Index samples = op.out.size() / op.scales.size() / op.window.pixels_out();
  const Index tile = std::clamp<Index>(kInt8TilePixels / op.window.pixels_out(), 1,
                                       ceil_div(samples, pool.threads()));
  std::atomic<bool> failed = false;
  pool.for_tiles(samples, tile, [&](Range some) {
    if (!HWY_DYNAMIC_DISPATCH(convolve_samples)(op, some)) failed = true;
  });
  if (failed)
    fail("oneDNN could not multiply bytes by [{}, {}] weights.", op.window.patch(),
         op.scales.size());
}

}  // namespace lockstep::ops::cpu
#endif
