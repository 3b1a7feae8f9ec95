#pragma once

#include <string>

#include "ops/cpu/scratch.h"
#include "ops/cpu/thread_pool.h"
#include "ops/op.h"

namespace lockstep::ops::cpu {

class PackedWeights;

// Values in one task of a memory-bound op: enough to hide the cost of handing it out.
constexpr Index kTaskValues = Index{1} << 15;

constexpr Index kInt8TilePixels = 256;

// Calls kernel(op, range) for the tiles of 0 .. length-1.
template <class Kernel, class Chosen>
void run_tiles(ThreadPool& pool, Kernel* kernel, const Chosen& op, Index length,
               Index tile = kTaskValues) {
  pool.for_tiles(length, tile, [&](Range range) { kernel(op, range); });
}

void run(ThreadPool& pool, const Zero& op);
void run(ThreadPool& pool, const Copy& op);
void run(ThreadPool& pool, const ScaleBytes& op);
void run(ThreadPool& pool, const ReduceSum& op);
// Without a cache, the product is part of a larger task, and is not split for more threads.
void run(ThreadPool& pool, const Matmul& op, PackedWeights* cache = nullptr);
void run(ThreadPool& pool, const Convolve& op, PackedWeights& cache);
void run(ThreadPool& pool, const NodeProducts& op);
void run(ThreadPool& pool, const Attention& op);
void run(ThreadPool& pool, const Int8Convolve& op);
void run(ThreadPool& pool, const Update& op);
void run(ThreadPool& pool, const MomentumDirection& op);
void run(ThreadPool& pool, const Encode& op);
void run(ThreadPool& pool, const DecodeSum& op);

// The most scratch that these ops take on so many threads, whatever their type.
Index scratch_bytes(const Matmul& op, int threads);
Index scratch_bytes(const Convolve& op, int threads);
Index scratch_bytes(const Attention& op, int threads);

void run_rows(ThreadPool& pool, const Op& op, Extent extent);
void run(ThreadPool& pool, const RowOp auto& op) { run_rows(pool, op, op.extent()); }

void run_whole_rows(ThreadPool& pool, const Op& op, Extent extent);
void run(ThreadPool& pool, const WholeRowOp auto& op) { run_whole_rows(pool, op, op.whole_rows()); }

void run_columns(ThreadPool& pool, const Op& op, const ColumnTotals& totals);
void run(ThreadPool& pool, const ColumnOp auto& op) { run_columns(pool, op, op.totals()); }

// Runs one of the simpler ops that ops/lowering.h emits.
void run_part(ThreadPool& pool, const Op& op);

// Runs an op on the calling thread, from inside a task.
template <class Chosen>
void run_here(const Chosen& op) {
  ThreadPool alone(1);
  run(alone, op);
}

// The hardware prefetcher misses the short, strided rows of a block of a wider matrix.
inline void prefetch_later_row(const ConstTensor& block, Index row, Range columns) {
  constexpr Index kLongestRow = 4096;
  const Index bytes = columns.size() * element_bytes(block.type);
  const Index ahead = bytes > kLongestRow / 4 ? 2 : 8;
  if (block.is_contiguous() || row + ahead >= block.rows || bytes > kLongestRow) return;
  for (Index i = 0; i < bytes; i += 64)
    __builtin_prefetch(block.address(row + ahead, columns.begin) + i);
}

void copy_block(const ConstTensor& from, const Tensor& to);
// The two transposes take bf16 only.
void transpose_block(const ConstTensor& from, const Tensor& to);
// A transposed im2col: writes elements `part` of the patches of `pixels`, as (part, pixels).
void transpose_patches(const Window& window, const ConstTensor& images, Range pixels, Range part,
                       const Tensor& to);

// Returns the tensor itself if it has that type, and otherwise a converted copy in `scratch`.
inline ConstTensor as_type(DType type, const ConstTensor& tensor, Scratch& scratch) {
  if (tensor.type == type) return tensor;
  const Tensor copy = scratch.matrix(type, tensor.rows, tensor.columns);
  run_here(cast(tensor, copy));
  return copy;
}

// Rounds an operand to `rounding` if that has 16 bits, and returns it in `type`.
inline ConstTensor as_operand(DType rounding, DType type, const ConstTensor& tensor,
                              Scratch& scratch) {
  thread_local Scratch rounded;
  if (rounding == DType::kFp32 || rounding == type) return as_type(type, tensor, scratch);
  return as_type(type, as_type(rounding, tensor, rounded), scratch);
}

// Applies the epilogue to a tile of a product and stores it, while it is in the cache. If `sums` is
// `out` itself, the product has already done any accumulation.
inline void store_sums(const Tensor& sums, const Tensor& out, Epilogue epilogue, bool accumulate) {
  const bool in_place = sums.data == out.data;
  if (accumulate && !in_place) epilogue.residual = out;
  if (!in_place || !epilogue.empty()) run_here(Pointwise{sums, out, epilogue});
}

// The type in which this CPU multiplies such operands: bf16 if it has instructions for that, and
// else fp32.
DType multiplied_as(DType type);
// Computes one product of a batch, on a CPU with bf16 instructions.
void multiply_bf16(ThreadPool& pool, const Matmul& op, PackedWeights* cache);

// Computes a product whose right operand is_for_decoding.
void multiply_for_decoding(ThreadPool& pool, const Matmul& op);

// The instruction set that the vector kernels dispatch to.
std::string vector_target();
bool uses_plain_kernels();

}  // namespace lockstep::ops::cpu
