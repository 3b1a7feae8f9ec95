#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include "ops/cpu/kernels.h"
#include "ops/cpu/scratch.h"
#include "ops/error.h"

namespace lockstep::ops::cpu {
namespace {

// oneDNN's own threading splits sums by the number of threads. Tiles of a fixed size, each on one
// thread and over the whole depth, give the same bits on any number.
constexpr Index kTileRows = 256;
constexpr Index kTileColumns = 256;

// The operands and the result are fp32.
void sgemm(const Matmul& op) {
  if (const TileProduct multiply = packed_product())
    return multiply(op, {0, op.out.rows}, {0, op.out.columns});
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

Operand widened(const Operand& operand, Scratch& room) {
  const Tensor wide = room.matrix(DType::kFp32, operand.matrix.rows, operand.matrix.columns);
  run_here(cast(operand.matrix, wide));
  return {wide, operand.transposed};
}

void multiply_tile(const Matmul& op, Range rows, Range columns) {
  const Range depth{0, op.depth()};
  const Tensor out = op.out.block(rows, columns);
  const Operand left = op.left.block(rows, depth);
  const Operand right = op.right.block(depth, columns);
  Epilogue epilogue = op.epilogue.block(rows, columns);
  if (!left.matrix.is_16_bit()) {
    sgemm({left, right, out, op.accumulate});
    if (!epilogue.empty()) run_here(Pointwise{out, out, epilogue});
    return;
  }
  thread_local std::array<Scratch, 3> room;
  const Tensor sums = room[0].matrix(DType::kFp32, out.rows, out.columns);
  sgemm({widened(left, room[1]), widened(right, room[2]), sums});
  if (op.accumulate) epilogue.residual = out;
  run_here(Pointwise{sums, out, epilogue});
}

}  // namespace

void run(ThreadPool& pool, const Matmul& op) {
  const Index down = ceil_div(op.out.rows, kTileRows);
  const Index across = ceil_div(op.out.columns, kTileColumns);
  for (Index i = 0; i < op.batch; ++i) {
    Matmul one = op;
    one.left.matrix.data = op.left.matrix.address(0, i * op.next.left);
    one.right.matrix.data = op.right.matrix.address(0, i * op.next.right);
    one.out.data = op.out.address(0, i * op.next.out);
    pool.for_each_with_chore(down * across, [&](Index tile) {
      multiply_tile(one, piece_of({0, op.out.rows}, tile / across, down, 16),
                    piece_of({0, op.out.columns}, tile % across, across, 16));
    });
  }
}

}  // namespace lockstep::ops::cpu
