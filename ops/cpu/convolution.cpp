// Cuts a convolution into tiles of a few samples. The cuts depend on shapes alone.
#include <bit>

#include "ops/cpu/convolution_plan.h"
#include "ops/cpu/packed_kernels.h"
#include "ops/cpu/packed_weights.h"
#include "ops/cpu/patches.h"
#include "ops/lowering.h"

namespace lockstep::ops::cpu {
namespace {

constexpr Index kMostPartials = 16;  // The most partial sums of a weight gradient.

// 16-bit operands that the CPU cannot multiply are converted to fp32 tile by tile.
DType multiplied_type(const Convolve& op) { return multiplied_as(op.type()); }

bool is_thin(const Convolve& op) { return op.window.channels <= 4; }

Index samples_in_tile(const Convolve& op) {
  // Each tile writes a whole weight gradient, so use few tiles if operands need no copy.
  if (op.kind == Convolve::Kind::kWeightGradient && !is_thin(op) && onednn::has_avx512() &&
      multiplied_type(op) == op.type()) {
    constexpr Index kLeastPixels = 4096;
    const Index tiles = std::clamp<Index>(op.grad_output.rows / kLeastPixels, 2, kMostPartials);
    return ceil_div(op.samples(), static_cast<Index>(std::bit_floor<size_t>(tiles)));
  }
  // A tile should be large enough to amortise loading the weights, yet fit the L2 cache.
  const Index sample =
      op.window.pixels_in() * op.window.channels + op.window.pixels_out() * op.filters();
  const Index wanted = std::max(2 * kTaskValues, op.window.patch() * op.filters()) / sample;
  return std::min(std::clamp<Index>(wanted, 1, 8), op.samples());
}

struct ConvolutionTiles {
  explicit ConvolutionTiles(const Convolve& whole) : op(whole), size(samples_in_tile(whole)) {}

  Index count() const { return ceil_div(op.samples(), size); }
  Range samples(Index tile) const {
    return {tile * size, std::min((tile + 1) * size, op.samples())};
  }
  Range rows(Index tile, Index pixels) const {
    return {samples(tile).begin * pixels, samples(tile).end * pixels};
  }

  const ConvolutionPlan& plan(Index tile, DType result) const {
    return ConvolutionPlan::of(
        {op.kind, op.window, op.filters(), samples(tile).size(), multiplied_type(op), result});
  }

  void run(Index tile, const std::byte* packed, const Tensor& result) const {
    thread_local std::array<Scratch, 2> buffer;
    const auto operand = [&](const ConstTensor& all, Index pixels, Scratch& own) {
      return as_type(multiplied_type(op), all.row_range(rows(tile, pixels)), own).data;
    };
    plan(tile, result.type)
        .run(op.kind == Convolve::Kind::kInputGradient
                 ? nullptr
                 : operand(op.images, op.window.pixels_in(), buffer[0]),
             packed,
             op.kind == Convolve::Kind::kForward
                 ? nullptr
                 : operand(op.grad_output, op.window.pixels_out(), buffer[1]),
             result.data);
  }

  const Convolve& op;
  Index size;
};

// oneDNN 2's fp32 forward kernels beat its backward ones, if the size pays for mirroring filters.
bool goes_faster_forward(const Convolve& op) {
  const auto is_plain = [](const Slide& slide) {
    return slide.stride == 1 && slide.pad < slide.size;
  };
  return DNNL_VERSION_MAJOR < 3 && op.kind == Convolve::Kind::kInputGradient &&
         multiplied_type(op) == DType::kFp32 && onednn::has_avx512() && is_plain(op.window.down) &&
         is_plain(op.window.across) && op.samples() * op.window.pixels_in() >= 2048;
}

// At a stride of 1, the gradient of the images is itself a convolution, with mirrored filters.
Convolve as_forward(const Convolve& op) {
  const auto back = [](const Slide& slide) {
    return Slide{slide.out, slide.in, slide.size, 1, slide.size - 1 - slide.pad};
  };
  return {.window = {back(op.window.down), back(op.window.across), op.filters()},
          .images = op.grad_output,
          .weights = op.weights,
          .out = op.out,
          .accumulate = op.accumulate,
          .weights_version = op.weights_version};
}

// From (taps, channels, filters) to (taps in reverse, filters, channels).
ConstTensor mirrored(const ConstTensor& weights, Index taps, Scratch& buffer) {
  const Index channels = weights.rows / taps;
  const Tensor out = buffer.matrix(DType::kFp32, taps * weights.columns, channels);
  for (Index row = 0; row < weights.rows; ++row) {
    const float* from = weights.get<float>(row);
    float* to = out.get<float>((taps - 1 - row / channels) * weights.columns) + row % channels;
    for (Index filter = 0; filter < weights.columns; ++filter) to[filter * channels] = from[filter];
  }
  return out;
}

void convolve_images(ThreadPool& pool, const Convolve& op, bool mirrors, PackedWeights& cache) {
  const ConvolutionTiles tiles(op);
  // A 16-bit result is rounded once, after its epilogue.
  const bool in_place =
      !op.accumulate &&
      (!op.out.is_16_bit() || (op.out.type == multiplied_type(op) && op.epilogue.empty()));
  const DType result = in_place ? op.out.type : DType::kFp32;
  const auto pack = [&](Index tile) {
    thread_local std::array<Scratch, 2> buffer;
    const ConvolutionPlan& plan = tiles.plan(tile, result);
    const Index samples = tiles.samples(tile).size();
    const bool backward = mirrors || op.kind == Convolve::Kind::kInputGradient;
    const PackedWeights::Copy copy =
        cache.find(op.weights, op.weights_version, {backward ? 1 : 0, samples, mirrors ? -1 : 0},
                   plan.packed_bytes(), samples < tiles.size);
    if (copy.is_stale) {
      const ConstTensor weights = as_operand(op.type(), multiplied_type(op), op.weights, buffer[0]);
      plan.pack_weights(mirrors ? mirrored(weights, op.window.taps(), buffer[1]) : weights,
                        copy.bytes.data());
    }
    return copy.bytes.data();
  };
  // oneDNN may choose another layout for a last tile that is shorter.
  const std::byte* packed = pack(0);
  const std::byte* packed_for_last =
      op.samples() % tiles.size == 0 ? packed : pack(tiles.count() - 1);
  pool.for_each_with_progress(tiles.count(), [&](Index tile) {
    thread_local Scratch buffer;
    const Range rows = tiles.rows(tile, op.out.rows / op.samples());
    const Tensor out = op.out.row_range(rows);
    const Tensor sums = in_place ? out : buffer.matrix(result, out.rows, out.columns);
    tiles.run(tile, tile + 1 == tiles.count() ? packed_for_last : packed, sums);
    store_sums(sums, out, op.epilogue.block(rows, {0, out.columns}), op.accumulate);
  });
}

// For up to four channels, im2col and a product are faster: oneDNN would pad them to a vector.
template <class T>
void thin_weight_gradient(const Convolve& op, Range pixels, const Tensor& out) {
  constexpr Index kPixels = 1024;
  thread_local Scratch buffer;
  for (Index first = pixels.begin; first < pixels.end; first += kPixels) {
    const Range some{first, std::min(first + kPixels, pixels.end)};
    const std::span<T> patches = buffer.take<T>(some.size() * op.window.patch());
    write_patches(op.window, op.images.get<T>(), some, T(), patches);
    run_here(Matmul{{Tensor(patches).with_columns(op.window.patch()), true},
                    {op.grad_output.row_range(some)},
                    out,
                    first > pixels.begin});
  }
}

// Each part of the samples gives a whole gradient, and those are then summed.
void find_weight_gradient(ThreadPool& pool, const Convolve& op) {
  const ConvolutionTiles tiles(op);
  const Index pixels = op.samples() * op.window.pixels_out();
  const Index parts = std::min(tiles.count(), kMostPartials);
  thread_local Scratch partials_scratch;
  const Tensor partials = partials_scratch.matrix(DType::kFp32, parts, op.out.size());
  pool.for_each_with_progress(parts, [&](Index part) {
    thread_local Scratch buffer;
    const Tensor sum = partials.row(part).with_columns(op.filters());
    if (is_thin(op)) {
      const auto thin = op.type() == DType::kBf16   ? thin_weight_gradient<Bf16>
                        : op.type() == DType::kFp16 ? thin_weight_gradient<Fp16>
                                                    : thin_weight_gradient<float>;
      return thin(op, piece_of({0, pixels}, part, parts), sum);
    }
    const Range own = piece_of({0, tiles.count()}, part, parts);
    for (Index tile = own.begin; tile < own.end; ++tile) {
      const Tensor result =
          tile == own.begin ? sum : buffer.matrix(sum.type, sum.rows, sum.columns);
      tiles.run(tile, nullptr, result);
      if (tile > own.begin) run_here(add(sum, result, sum));
    }
  });
  run(pool, ColumnSums{partials, op.out.flat(), op.accumulate});
}

// Calls find(pixels, rows, sums) for some rows of the weight gradient over a part of the pixels, as
// a task, and then adds up the parts.
template <class Find>
void find_in_strips(ThreadPool& pool, const Convolve& op, const Find& find) {
  constexpr Index kTaskRows = 256;
  constexpr Index kLeastPixels = 1024;
  const Index pixels = op.grad_output.rows;
  const Index strips = ceil_div(op.window.patch(), kTaskRows);
  const Index parts = static_cast<Index>(std::bit_floor<size_t>(
      std::clamp<Index>(pixels / kLeastPixels, 1, ceil_div(kMostPartials, strips))));
  const bool in_place = parts == 1 && !op.accumulate;
  thread_local Scratch scratch;
  const Tensor partials =
      in_place ? op.out.flat() : scratch.matrix(DType::kFp32, parts, op.out.size());
  pool.for_each_with_progress(parts * strips, [&](Index task) {
    const Range rows = piece_of({0, op.window.patch()}, task % strips, strips, 32);
    find(op, piece_of({0, pixels}, task / strips, parts, 32), rows,
         partials.row(task / strips).with_columns(op.filters()).row_range(rows));
  });
  if (!in_place) run(pool, ColumnSums{partials, op.out.flat(), op.accumulate});
}

// In bf16, a blockwise product of the transposed patches is a third faster than oneDNN's weight
// gradient.
void multiply_patches(const Convolve& op, Range pixels, Range rows, const Tensor& sums) {
  constexpr Index kBlockPixels = 512;
  thread_local Scratch buffer;
  for (Index first = pixels.begin; first < pixels.end; first += kBlockPixels) {
    const Range some{first, std::min(first + kBlockPixels, pixels.end)};
    const Tensor patches = buffer.matrix(DType::kBf16, rows.size(), some.size());
    transpose_patches(op.window, op.images, some, rows, patches);
    run_here(Matmul{{patches}, {op.grad_output.row_range(some)}, sums, first > pixels.begin});
  }
}

// Where weights are many and pixels few, partial gradients cost more than writing out the patches.
bool goes_faster_as_product(const Convolve& op) {
  return op.kind == Convolve::Kind::kWeightGradient && op.filters() >= 256 &&
         op.grad_output.rows < 8192;
}

void lower_to_products(ThreadPool& pool, const Convolve& op, PackedWeights& cache) {
  constexpr Index kWorkspaceValues = Index{1} << 21;
  thread_local Scratch buffer;
  const Floats patches = buffer.take(std::max(kWorkspaceValues, op.window.patch()));
  lower(op, std::as_writable_bytes(patches), [&](const Op& part) {
    const auto* product = std::get_if<Matmul>(&part);
    product != nullptr ? run(pool, *product, &cache) : run_part(pool, part);
  });
}

}  // namespace

// The weights are converted, mirrored and packed twice, and their gradient comes in parts.
Index scratch_bytes(const Convolve& op, int threads) {
  const Index weights = op.window.patch() * op.filters();
  const Index sample =
      op.window.pixels_in() * op.window.channels + op.window.pixels_out() * op.filters();
  const Index tile = std::clamp(std::max(2 * kTaskValues, weights), sample, 8 * sample);
  const bool in_parts = op.kind == Convolve::Kind::kWeightGradient && !goes_faster_as_product(op);
  const Index parts = in_parts ? std::min(op.samples(), kMostPartials) : 0;
  return Index{sizeof(float)} * ((4 + parts) * weights + threads * (2 * tile + weights));
}

void run(ThreadPool& pool, const Convolve& op, PackedWeights& cache) {
  if (op.kind == Convolve::Kind::kWeightGradient && multiplied_type(op) == DType::kBf16 &&
      op.window.channels >= 32)
    return find_in_strips(pool, op, multiply_patches);
  if (suits_packed_kernels(op)) return find_in_strips(pool, op, find_packed_weight_gradient);
  // The lowering is the reference that oneDNN's convolutions are checked against.
  if (uses_plain_kernels() || goes_faster_as_product(op)) return lower_to_products(pool, op, cache);
  if (op.kind == Convolve::Kind::kWeightGradient) return find_weight_gradient(pool, op);
  const bool mirrors = goes_faster_forward(op);
  convolve_images(pool, mirrors ? as_forward(op) : op, mirrors, cache);
}

}  // namespace lockstep::ops::cpu
