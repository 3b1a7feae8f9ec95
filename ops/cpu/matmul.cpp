#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include "ops/cpu/kernels.h"
#include "ops/error.h"

namespace lockstep::ops::cpu {
namespace {

// oneDNN's own threading splits sums by the number of threads. Tiles of a fixed size, each on one
// thread and over the whole depth, give the same bits on any number.
constexpr Index kTileRows = 256;
constexpr Index kTileColumns = 256;

dnnl_status_t multiply_tile(const Matmul& op, Range rows, Range columns) {
  omp_set_num_threads(1);
  const bool flip_left = op.left.transposed;
  const bool flip_right = op.right.transposed;
  return dnnl_sgemm(
      flip_left ? 'T' : 'N', flip_right ? 'T' : 'N', rows.size(), columns.size(), op.depth, 1,
      &op.left.values[rows.begin * (flip_left ? 1 : op.left_step())], op.left_step(),
      &op.right.values[columns.begin * (flip_right ? op.right_step() : 1)], op.right_step(),
      op.accumulate ? 1 : 0, &op.out[rows.begin * op.out_step() + columns.begin], op.out_step());
}

// Tall tiles pack the right operand less often, and narrow ones keep more threads busy.
void multiply_packed(ThreadPool& pool, const Matmul& op, TileProduct multiply) {
  constexpr Index kMostRows = 1056;
  Index down = ceil_div(op.rows, kMostRows);
  Index across = ceil_div(op.columns, kPackedColumns);
  while (pool.threads() > 1 && down * across < 3 * pool.threads() &&
         std::max(op.rows / down, op.columns / across) >= 96) {
    ++(op.rows / down > op.columns / across ? down : across);
  }
  pool.for_each_with_chore(down * across, [&](Index tile) {
    const Range rows = piece_of({0, op.rows}, tile / across, down, 6);
    const Range columns = piece_of({0, op.columns}, tile % across, across, 16);
    if (!rows.empty() && !columns.empty()) multiply(op, rows, columns);
  });
}

void multiply_one(ThreadPool& pool, const Matmul& op) {
  if (const TileProduct multiply = packed_product()) return multiply_packed(pool, op, multiply);
  const Index down = ceil_div(op.rows, kTileRows);
  const Index across = ceil_div(op.columns, kTileColumns);
  std::atomic<dnnl_status_t> failure = dnnl_success;
  pool.for_each_with_chore(down * across, [&](Index tile) {
    const dnnl_status_t status =
        multiply_tile(op, piece_of({0, op.rows}, tile / across, down, 16),
                      piece_of({0, op.columns}, tile % across, across, 16));
    if (status != dnnl_success) failure = status;
  });
  if (failure != dnnl_success) {
    fail("oneDNN could not multiply [{}, {}] by [{}, {}] (status {}).", op.rows, op.depth, op.depth,
         op.columns, static_cast<int>(failure.load()));
  }
}

}  // namespace

void run(ThreadPool& pool, const Matmul& op) {
  for (Index i = 0; i < op.count; ++i) {
    Matmul one = op;
    one.left.values = op.left.values.subspan(i * op.next.left);
    one.right.values = op.right.values.subspan(i * op.next.right);
    one.out = op.out.subspan(i * op.next.out);
    multiply_one(pool, one);
  }
}

}  // namespace lockstep::ops::cpu
