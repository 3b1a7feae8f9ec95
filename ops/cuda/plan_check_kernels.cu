// Generates operands and compares results on the GPU, since they may take gigabytes.
#include "ops/cuda/elements.cuh"

namespace lockstep::ops::cuda {
namespace {

LOCKSTEP_KERNEL fill_values(const FillRandomly op) {
  for_each_element<kHalfLanes>(op.out.extent(), [&](Index row, auto at) {
    at.store(op.out, row, lanes<kHalfLanes>([&](int i) {
               return (2 * op.key.uniform(row * op.out.columns + at.offset + i) - 1) * op.bound;
             }));
  });
}

LOCKSTEP_KERNEL compare_values(const Compare op) {
  Difference own;
  for_each_element<kHalfLanes>(op.found.extent(), [&](Index row, auto at) {
    const Reals<kHalfLanes> expected = at.load(op.expected, row);
    const Reals<kHalfLanes> error = at.load(op.found, row) - expected;
    own += {largest_of_lanes(abs(error)), largest_of_lanes(abs(expected)),
            sum_of_lanes(error * error), sum_of_lanes(expected * expected)};
  });
  const Difference all{largest_over<kThreads>(own.largest_error),
                       largest_over<kThreads>(own.largest_value),
                       sum_over<kThreads>(own.squared_errors), sum_over<kThreads>(own.squares)};
  if (threadIdx.x == 0) op.of_blocks[blockIdx.x] = all;
}

}  // namespace

void run(const Queue& queue, const FillRandomly& op) {
  launch(queue, "the filling kernel", fill_values, grid_over<kHalfLanes>(op.out.extent()), op);
}

void run(const Queue& queue, const Compare& op) {
  launch(queue, "the comparing kernel", compare_values, std::ssize(op.of_blocks), op);
}

}  // namespace lockstep::ops::cuda
