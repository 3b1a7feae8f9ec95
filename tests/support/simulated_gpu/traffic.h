#pragma once

#include <boost/core/demangle.hpp>

#include "ops/cuda/kernels.h"
#include "tests/support/simulated_gpu/threads.h"

// The bytes that each kernel must read and write, if caches serve all that it touches twice. The
// test gpu_budget compares these with what the kernels do touch.
namespace simulated {

namespace ops = lockstep::ops;

template <class... Tensors>
double bytes_in(const Tensors&... tensors) {
  return (0.0 + ... + static_cast<double>(tensors.size() * element_bytes(tensors.type)));
}

inline double index_bytes(lockstep::ConstIndices indices) {
  return static_cast<double>(indices.size_bytes());
}

template <class Other>
double traffic(const Other& /*op*/) {
  return -1;
}

inline double traffic(const ops::Epilogue& op) {
  return bytes_in(op.bias, op.residual, op.pre_activation);
}
inline double traffic(const ops::Pointwise& op) {
  return bytes_in(op.in, op.out) + traffic(op.epilogue);
}
inline double traffic(const ops::ActivationBackward& op) {
  return op.kind == ops::Activation::kIdentity ? bytes_in(op.gradient)
                                               : bytes_in(op.saved, op.gradient, op.gradient);
}
inline double traffic(const ops::EpilogueBackward& op) { return traffic(op.activation); }
inline double traffic(const ops::Axpby& op) { return bytes_in(op.x, op.y, op.out, op.copy); }
inline double traffic(const ops::PiecewiseLinear& op) { return bytes_in(op.in, op.out, op.sign); }
inline double traffic(const ops::SwiGlu& op) { return bytes_in(op.in, op.out); }
inline double traffic(const ops::SwiGluBackward& op) {
  return bytes_in(op.in, op.grad_output, op.grad_input);
}
inline double traffic(const ops::Rotary& op) { return bytes_in(op.values, op.values, op.angles); }
inline double traffic(const ops::ColumnSums& op) { return bytes_in(op.matrix); }
inline double traffic(const ops::RowSquares& op) { return bytes_in(op.values, op.out); }
inline double traffic(const ops::ReduceSum& op) { return bytes_in(op.values); }
inline double traffic(const ops::ScaleBytes& op) {
  return static_cast<double>(op.bytes.size()) + bytes_in(op.out);
}
inline double traffic(const ops::Pool& op) {
  return bytes_in(op.in, op.out, op.choices) + traffic(op.epilogue);
}

inline double traffic(const ops::LayerNorm& op) {
  return bytes_in(op.in, op.gain, op.bias, op.moments, op.out, op.residual, op.sum);
}
inline double traffic(const ops::LayerNormBackward& op) {
  return bytes_in(op.x, op.gain, op.moments, op.grad_output) +
         bytes_in(op.grad_input) * (op.accumulate ? 2 : 1);
}
inline double traffic(const ops::LayerNormParameterGradients& op) {
  return bytes_in(op.x, op.moments, op.grad_output);
}

inline double traffic(const ops::BatchNormSums& op) { return bytes_in(op.x); }
inline double traffic(const ops::BatchNormMoments& op) {
  return bytes_in(op.x.row(0), op.sums, op.running, op.moments) +
         bytes_in(op.report) * (op.accumulate ? 2 : 1);
}
inline double traffic(const ops::BatchNorm& op) {
  return bytes_in(op.x, op.moments, op.gain, op.out) + traffic(op.epilogue);
}
inline double traffic(const ops::BatchNormGradientSums& op) {
  return traffic(op.activation) + bytes_in(op.x, op.moments);
}
inline double traffic(const ops::BatchNormBackward& op) {
  return bytes_in(op.x, op.moments, op.gain, op.grad_bias, op.grad_gain, op.grad_output,
                  op.grad_input);
}
inline double traffic(const ops::TrackStatistics& op) {
  return bytes_in(op.report, op.running, op.running);
}

// As if no id came twice.
inline double traffic(const ops::GatherRows& op) {
  return index_bytes(op.ids) + bytes_in(op.table.row(0)) * static_cast<double>(op.out.rows) +
         bytes_in(op.out);
}
inline double traffic(const ops::SumRows& op) {
  return index_bytes(op.starts) + index_bytes(op.members) + index_bytes(op.targets) +
         bytes_in(op.source.row(0)) * static_cast<double>(op.members.size()) +
         bytes_in(op.out.row(0)) * static_cast<double>(op.extent().rows) *
             (op.targets.empty() ? 1 : 2);
}
inline double traffic(const ops::SoftmaxLoss& op) {
  return index_bytes(op.labels) + bytes_in(op.rows.outputs, op.rows.gradient, op.rows.losses,
                                           op.rows.scores, op.in_top_five);
}
inline double traffic(const ops::Update& op) {
  return op.ids.empty()
             ? bytes_in(op.gradient, op.working) + 2 * bytes_in(op.weights, op.first, op.second)
             : -1;
}
inline double traffic(const ops::MomentumDirection& op) {
  return bytes_in(op.gradient, op.gradient, op.momentum, op.next_momentum);
}

inline double traffic(const ops::cuda::SumBands& op) { return bytes_in(op.firsts, op.seconds); }
inline double traffic(const ops::cuda::SumSlices& op) { return bytes_in(op.in, op.out); }
inline double traffic(const ops::cuda::Pad& op) { return bytes_in(op.in, op.out); }
inline double traffic(const ops::cuda::Transpose& op) {
  return bytes_in(op.in) + bytes_in(op.out) * (op.accumulate ? 2 : 1);
}

// A kernel is named for its first argument, which is its op.
template <class First, class... Rest>
Launch cost_of(const First& op, const Rest&... /*rest*/) {
  const std::string type = boost::core::demangle(typeid(First).name());
  return {type.substr(type.rfind(':') + 1), traffic(op)};
}

template <class First>
Launch cost_of(const First& op, const ops::ColumnTotals& sums, lockstep::Index /*bands*/) {
  Launch cost = cost_of(op);
  if (cost.bytes >= 0) cost.bytes += bytes_in(sums.first, sums.second) * (sums.accumulate ? 2 : 1);
  return cost;
}

inline Launch cost_of(double* const& /*partials*/, const lockstep::Index& count,
                      double* const& /*total*/) {
  return {"AddUp of blocks", static_cast<double>((count + 2) * sizeof(double))};
}

inline Launch cost_of() { return {"kernel", -1}; }

}  // namespace simulated
