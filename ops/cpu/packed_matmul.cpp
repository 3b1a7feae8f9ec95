// Cuts fp32 products into work for the packed kernels.
#include "ops/cpu/packed_kernels.h"
#include "ops/cpu/packed_weights.h"

namespace lockstep::ops::cpu {
namespace {

using Packed = PackedKernels;

// A group should stay in the last-level cache.
constexpr Index kGroupValues = Index{1} << 20;
constexpr Index kGroupDepth = 4 * Packed::kDepth;

// Weights that few rows read, as in one time step of an LSTM, are one group, which the next time
// step finds packed.
bool is_one_group(const Matmul& op) {
  return op.out.rows <= 2 * Packed::kRows && op.right.matrix.size() <= PackedWeights::kMostValues;
}

// A part of the right operand that all threads pack together, and then all multiply by.
class PackedGroup {
 public:
  PackedGroup(const Matmul& op, Range depth, Range columns, PackedWeights& cache, Index version)
      : op_(op),
        depth_(depth),
        columns_(columns),
        width_(round_up(columns.size(), Packed::kPanel)),
        copy_(cache.find(op.right.matrix, version, {op.right.transposed ? 1 : 0},
                         depth.size() * width_ * Index{sizeof(float)})) {}

  void pack(ThreadPool& pool) const {
    const Index across = ceil_div(columns_.size(), Packed::kColumns);
    pool.for_each(copy_.is_stale ? blocks() * across : 0, [&](Index task) {
      thread_local Scratch widened;
      const Range depth = block(task / across);
      const Range columns = piece_of(columns_, task % across, across, Packed::kPanel);
      Operand right = op_.right.block(depth, columns);
      right.matrix = as_type(DType::kFp32, right.matrix, widened);
      packed_kernels()->pack(right, panels(depth, columns));
    });
  }

  // Tiles are wide, to pack a transposed left operand seldom, but enough to keep all threads busy.
  void multiply(ThreadPool& pool) const {
    constexpr Index kWidest = 4 * Packed::kColumns;
    constexpr Index kNarrowest = 4 * Packed::kPanel;
    const Index threads = pool.threads();
    const Index down = ceil_div(op_.out.rows, Packed::kRows);
    const Index wanted = threads == 1 ? 1 : round_up(4 * threads, down) / down;
    const Index across = std::max(ceil_div(columns_.size(), kWidest),
                                  std::min(wanted, columns_.size() / kNarrowest));
    pool.for_each_with_progress(down * across, [&](Index tile) {
      const Range rows = piece_of({0, op_.out.rows}, tile % down, down, 6);
      const Range columns = piece_of(columns_, tile / down, across, Packed::kPanel);
      const Tensor out = op_.out.block(rows, columns);
      for (Index i = 0; i < blocks(); ++i) {
        packed_kernels()->multiply(op_.left.block(rows, block(i)),
                                   Panels::packed(panels(block(i), columns), block(i).size()), out,
                                   op_.accumulate || block(i).begin > 0);
      }
      if (depth_.end == op_.depth()) store_sums(out, out, op_.epilogue.block(rows, columns), false);
    });
  }

 private:
  Index blocks() const { return ceil_div(depth_.size(), Packed::kDepth); }
  Range block(Index number) const {
    const Index begin = depth_.begin + number * Packed::kDepth;
    return {begin, std::min(begin + Packed::kDepth, depth_.end)};
  }
  float* panels(Range depth, Range columns) const {
    return reinterpret_cast<float*>(copy_.bytes.data()) + (depth.begin - depth_.begin) * width_ +
           (columns.begin - columns_.begin) * depth.size();
  }

  const Matmul& op_;
  Range depth_;
  Range columns_;
  Index width_;
  PackedWeights::Copy copy_;
};

}  // namespace

Index packed_values(const Matmul& op) {
  return std::min(op.right.matrix.size(),
                  is_one_group(op) ? PackedWeights::kMostValues : kGroupValues);
}

void multiply_packed(ThreadPool& pool, const Matmul& op, PackedWeights& cache) {
  const bool is_whole = is_one_group(op);
  const Index deepest = is_whole ? op.depth() : std::min(op.depth(), kGroupDepth);
  const Index groups = is_whole ? 1 : ceil_div(op.out.columns * deepest, kGroupValues);
  for (Index i = 0; i < groups; ++i) {
    const Range columns = piece_of({0, op.out.columns}, i, groups, Packed::kPanel);
    for_each_piece(op.depth(), deepest, [&](Range depth) {
      const PackedGroup group(op, depth, columns, cache, is_whole ? op.right.version : 0);
      group.pack(pool);
      group.multiply(pool);
    });
  }
}

void multiply_packed_here(const Matmul& op) {
  thread_local Scratch scratch;
  float* panels = scratch.take(Packed::kDepth * Packed::kColumns).data();
  const Range rows{0, op.out.rows};
  for_each_piece(op.out.columns, Packed::kColumns, [&](Range columns) {
    for_each_piece(op.depth(), Packed::kDepth, [&](Range depth) {
      packed_kernels()->pack(op.right.block(depth, columns), panels);
      packed_kernels()->multiply(op.left.block(rows, depth), Panels::packed(panels, depth.size()),
                                 op.out.column_range(columns), op.accumulate || depth.begin > 0);
    });
  });
}

void transpose_fp32(const ConstTensor& from, const Tensor& to, float* scratch) {
  packed_kernels()->pack({from, true}, scratch);
  for_each_piece(to.columns, Packed::kPanel, [&](Range columns) {
    const Tensor panel = Floats(scratch + columns.begin * to.rows, to.rows * Packed::kPanel);
    run_here(cast(panel.with_columns(Packed::kPanel).column_range({0, columns.size()}),
                  to.column_range(columns)));
  });
}

}  // namespace lockstep::ops::cpu
