// A convolution's weight gradient on the packed kernels, which is a third faster than oneDNN's for
// AVX2. It is taken transposed, as grad_output' * patches, so that the patches are the right
// operand and can be packed straight from the images.
#include <cstring>

#include "ops/cpu/kernels.h"
#include "ops/cpu/packed_kernels.h"

namespace lockstep::ops::cpu {
namespace {

// Packs elements `part` of the patches of `pixels`. A panel never spans two taps.
void pack_patches(const Convolve& op, Range pixels, Range part, float* packed) {
  constexpr Index kWidth = PackedKernels::kPanel;
  constexpr std::array<float, kWidth> kPadding{};
  const Window& window = op.window;
  std::array<const float*, PackedKernels::kDepth> sources;  // Null in the padding.
  for (Index element = part.begin; element < part.end; element += kWidth) {
    const Index tap = element / window.channels;
    const Index channel = element % window.channels;
    Index out_x = pixels.begin % window.across.out;
    Index line = pixels.begin / window.across.out;
    for (Index i = 0; (element == part.begin || channel == 0) && i < pixels.size();
         ++line, out_x = 0) {
      const Index y = window.down.start_of(line % window.down.out) + tap / window.across.size;
      const Index start = (line / window.down.out * window.down.in + y) * window.across.in;
      const Index tap_x = tap % window.across.size;
      for (; out_x < window.across.out && i < pixels.size(); ++out_x, ++i) {
        const Index x = window.across.start_of(out_x) + tap_x;
        const bool inside = y >= 0 && y < window.down.in && x >= 0 && x < window.across.in;
        sources[i] = inside ? op.images.get<float>(start + x) : nullptr;
      }
    }
    for (Index i = 0; i < pixels.size(); ++i, packed += kWidth) {
      std::memcpy(packed, sources[i] != nullptr ? sources[i] + channel : kPadding.data(),
                  sizeof(kPadding));
    }
  }
}

}  // namespace

bool suits_packed_kernels(const Convolve& op) {
  return packed_kernels() != nullptr && op.kind == Convolve::Kind::kWeightGradient &&
         op.type() == DType::kFp32 && op.window.channels % PackedKernels::kPanel == 0;
}

void find_packed_weight_gradient(const Convolve& op, Range pixels, Range part, const Tensor& out) {
  thread_local std::array<Scratch, 2> scratch;
  const Index filters = round_up(op.filters(), PackedKernels::kPanel);
  float* packed = scratch[0].take(std::max(PackedKernels::kDepth, filters) * part.size()).data();
  const Tensor sums = scratch[1]
                          .matrix(DType::kFp32, op.filters(), part.size() + PackedKernels::kPanel)
                          .column_range({0, part.size()});
  for (Index first = pixels.begin; first < pixels.end; first += PackedKernels::kDepth) {
    const Range some{first, std::min(first + PackedKernels::kDepth, pixels.end)};
    pack_patches(op, some, part, packed);
    packed_kernels()->multiply({op.grad_output.row_range(some), true},
                               Panels::packed(packed, some.size()), sums, first > pixels.begin);
  }
  transpose_fp32(sums, out, packed);
}

}  // namespace lockstep::ops::cpu
