#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <bit>

#include "ops/base/error.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/packed_kernels.h"
#include "ops/cpu/packed_weights.h"

namespace lockstep::ops::cpu {
namespace {

// oneDNN's own threading splits sums by the number of threads, which changes bits. Fixed tiles,
// each on one thread and over the whole depth (K), give the same bits on any number of threads.
constexpr Index kTileRows = 256;
constexpr Index kTileColumns = 256;

// The operands and the result are fp32.
void sgemm(const Matmul& op) {
  if (packed_kernels() != nullptr) return multiply_packed_here(op);
  omp_set_num_threads(1);
  const dnnl_status_t status =
      dnnl_sgemm(op.left.transposed ? 'T' : 'N', op.right.transposed ? 'T' : 'N', op.out.rows,
                 op.out.columns, op.depth(), 1, op.left.matrix.get<float>(), op.left.matrix.stride,
                 op.right.matrix.get<float>(), op.right.matrix.stride, op.accumulate ? 1 : 0,
                 op.out.get<float>(), op.out.stride);
  if (status != dnnl_success) {
    fail("oneDNN could not multiply [{}, {}] by [{}, {}] (status {}).", op.out.rows, op.depth(),
         op.depth(), op.out.columns, static_cast<int>(status));
  }
}

// 16-bit operands are widened a block at a time, which then stays in the cache.
void multiply_tile(const Matmul& op, Range rows, Range columns) {
  constexpr Index kWidenedDepth = 256;
  thread_local std::array<Scratch, 3> scratch;
  const bool widens = op.left.matrix.is_16_bit() || op.right.matrix.is_16_bit();
  const Tensor out = op.out.block(rows, columns);
  const Tensor sums =
      out.is_16_bit() ? scratch[0].matrix(DType::kFp32, out.rows, out.columns) : out;
  const Index blocks = widens ? ceil_div(op.depth(), kWidenedDepth) : 1;
  for (Index i = 0; i < blocks; ++i) {
    const Range depth = piece_of({0, op.depth()}, i, blocks, 16);
    Matmul block{op.left.block(rows, depth), op.right.block(depth, columns), sums,
                 i > 0 || (op.accumulate && !out.is_16_bit())};
    block.left.matrix = as_type(DType::kFp32, block.left.matrix, scratch[1]);
    block.right.matrix =
        as_operand(op.left.matrix.type, DType::kFp32, block.right.matrix, scratch[2]);
    sgemm(block);
  }
  store_sums(sums, out, op.epilogue.block(rows, columns), op.accumulate);
}

void multiply_one(ThreadPool& pool, const Matmul& op, PackedWeights* cache) {
  const DType type = op.left.matrix.type;
  if (op.right.is_for_decoding && (type == DType::kFp32 || type == op.right.matrix.type))
    return multiply_for_decoding(pool, op);
  if (multiplied_as(type) == DType::kBf16) return multiply_bf16(pool, op, cache);
  if (type == DType::kFp32 && cache != nullptr && packed_kernels() != nullptr)
    return multiply_packed(pool, op, *cache);
  const Index down = ceil_div(op.out.rows, kTileRows);
  const Index across = ceil_div(op.out.columns, kTileColumns);
  pool.for_each_with_progress(down * across, [&](Index tile) {
    multiply_tile(op, piece_of({0, op.out.rows}, tile / across, down, 16),
                  piece_of({0, op.out.columns}, tile % across, across, 16));
  });
}

// Split-K: a small weight gradient has too few tiles for the threads, so its depth is split.
Index depth_parts(const Matmul& op) {
  constexpr Index kLeastDepth = 1024;
  const bool is_gradient =
      op.left.transposed && !op.out.is_16_bit() && op.out.is_contiguous() && op.epilogue.empty();
  if (!is_gradient || op.out.size() > 2 * kTileRows * kTileColumns) return 1;
  return static_cast<Index>(
      std::bit_floor<size_t>(std::clamp<Index>(op.depth() / kLeastDepth, 1, 16)));
}

void multiply_in_parts(ThreadPool& pool, const Matmul& op, Index parts) {
  thread_local Scratch scratch;
  const Tensor partials = scratch.matrix(DType::kFp32, parts, op.out.size());
  pool.for_each_with_progress(parts, [&](Index part) {
    const Range depth = piece_of({0, op.depth()}, part, parts, 32);
    run_here(Matmul{op.left.block({0, op.out.rows}, depth),
                    op.right.block(depth, {0, op.out.columns}),
                    partials.row(part).with_columns(op.out.columns)});
  });
  run(pool, ColumnSums{partials, op.out.flat(), op.accumulate});
}

}  // namespace

Index scratch_bytes(const Matmul& op, int threads) {
  constexpr Index kOfThread = 3 * kTileRows * kTileColumns;
  const Index packed = packed_kernels() != nullptr
                           ? packed_values(op)
                           : std::min(op.right.matrix.size(), PackedWeights::kMostValues);
  const Index partials = depth_parts(op) > 1 ? depth_parts(op) * op.out.size() : 0;
  return (threads * kOfThread + packed + partials) * Index{sizeof(float)};
}

void run(ThreadPool& pool, const Matmul& op, PackedWeights* cache) {
  const Index parts = cache != nullptr ? depth_parts(op) : 1;
  for (Index i = 0; i < op.batch; ++i) {
    Matmul one = op;
    one.batch = 1;
    one.left.matrix.data = op.left.matrix.address(0, i * op.next.left);
    one.right.matrix.data = op.right.matrix.address(0, i * op.next.right);
    one.out.data = op.out.address(0, i * op.next.out);
    parts > 1 ? multiply_in_parts(pool, one, parts) : multiply_one(pool, one, cache);
  }
}

}  // namespace lockstep::ops::cpu
