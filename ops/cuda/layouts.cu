// Brings matrices into the layouts that cuBLASLt and cuDNN want, and back.
#include "ops/cuda/elements.cuh"

namespace lockstep::ops::cuda {
namespace {

LOCKSTEP_KERNEL pad_values(const Pad op) {
  for_each_element<kHalfLanes>(op.out.extent(), [&](Index row, auto at) {
    const Elements<kHalfLanes> source{at.offset, op.in.columns};
    at.store(op.out, row, row < op.in.rows ? source.load(op.in, row) : Reals<kHalfLanes>(0.0F));
  });
}

// A block takes a square through shared memory, so that it both reads and writes along rows.
LOCKSTEP_KERNEL transpose_squares(const Transpose op) {
  __shared__ float square[kWarp][kWarp + 1];  // The spare column spreads a column over the banks.
  const Index across = ceil_div(op.in.columns, kWarp);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  for_each_item<kThreads>(ceil_div(op.in.rows, kWarp) * across, [&](Index number) {
    const Index top = number / across * kWarp;
    const Index left = number % across * kWarp;
    for (int i = warp; i < kWarp && top + i < op.in.rows; i += kWarps) {
      if (left + lane() < op.in.columns) square[i][lane()] = op.in.read(top + i, left + lane());
    }
    __syncthreads();
    for (int i = warp; i < kWarp && left + i < op.out.rows; i += kWarps) {
      if (top + lane() >= op.out.columns) break;
      const float before = op.accumulate ? op.out.read(left + i, top + lane()) : 0;
      op.out.write(left + i, top + lane(), before + square[lane()][i]);
    }
    __syncthreads();
  });
}

}  // namespace

void run(const Queue& queue, const Pad& op) {
  launch(queue, "the padding kernel", pad_values, grid_over<kHalfLanes>(op.out.extent()), op);
}

void run(const Queue& queue, const Transpose& op) {
  const Index squares = ceil_div(op.in.rows, kWarp) * ceil_div(op.in.columns, kWarp);
  launch(queue, "the transposing kernel", transpose_squares, blocks_for(squares * kThreads), op);
}

}  // namespace lockstep::ops::cuda
