#pragma once

#include <cuda_runtime_api.h>

#include "ops/cuda/own_ops.h"
#include "ops/op.h"

namespace lockstep::ops::cuda {

// Sums that take two launches keep their partial results here.
constexpr Index kPartialBytes = Index{2} << 20;

struct Queue {
  cudaStream_t stream = nullptr;
  void* partials = nullptr;
};

void check(cudaError_t status, const char* call);

void run(const Queue& queue, const ReduceSum& op);
void run(const Queue& queue, const NodeProducts& op);

void run(const Queue& queue, const Update& op);
void run(const Queue& queue, const MomentumDirection& op);
void run(const Queue& queue, const Int8Convolve& op);
void run(const Queue& queue, const ScaleBytes& op);
void run(const Queue& queue, const Encode& op);
void run(const Queue& queue, const DecodeSum& op);

void run(const Queue& queue, const SumSlices& op);
void run(const Queue& queue, const Pad& op);
void run(const Queue& queue, const Transpose& op);
void run(const Queue& queue, const FillRandomly& op);
void run(const Queue& queue, const Compare& op);

void run_rows(const Queue& queue, const Op& op);
void run(const Queue& queue, const RowOp auto& op) { run_rows(queue, op); }
void run_whole_rows(const Queue& queue, const Op& op);
void run(const Queue& queue, const WholeRowOp auto& op) { run_whole_rows(queue, op); }
void run_columns(const Queue& queue, const Op& op);
void run(const Queue& queue, const ColumnOp auto& op) { run_columns(queue, op); }

}  // namespace lockstep::ops::cuda
