// Losses and sums.
#include <cmath>
#include <numeric>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/reductions.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

#include "ops/math/layers.inl"
#include "ops/math/losses.inl"

void softmax_row(const SoftmaxLoss& op, Index row) {
  const Range columns{0, op.rows.columns};
  if (op.labels[row] == kNoLabel) {
    op.rows.losses[row] = op.rows.scores[row] = 0;
    if (!op.rows.gradient.empty())
      std::fill_n(&op.rows.gradient[row * columns.end], columns.end, 0.0F);
    return;
  }
  const float* logits = &op.rows.outputs[row * columns.end];
  const float* largest = std::max_element(logits, logits + columns.end);
  const Real shift = *largest;
  Real totals;
  // Highway's exp turns a NaN into 0; the product with 0 brings it back.
  for_lanes(columns, [&](auto at) HWY_ATTR {
    const Real shifted = at.load(logits) - shift;
    totals = totals + at.inside(exp(shifted) + shifted * 0.0F);
  });
  const float total = sum_of_lanes(totals);
  const Index label = op.labels[row];
  op.rows.losses[row] = std::log(total) + (*largest - logits[label]);
  op.rows.scores[row] = largest - logits == label ? 1 : 0;
  if (op.rows.gradient.empty()) return;
  float* gradient = &op.rows.gradient[row * columns.end];
  const Real scale = op.rows.gradient_scale / total;
  for_lanes(columns,
            [&](auto at) HWY_ATTR { at.store(gradient, exp(at.load(logits) - shift) * scale); });
  gradient[label] -= op.rows.gradient_scale;
}

void distance_row(const DistanceLoss& op, Index row) {
  Real loss;
  Real score;
  for_lanes({0, op.rows.columns}, [&](auto at) HWY_ATTR {
    const DistanceTerms terms = apply(op, row, at);
    loss = loss + at.inside(terms.loss);
    score = score + at.inside(terms.score);
  });
  op.rows.losses[row] = sum_of_lanes(loss) / static_cast<float>(op.rows.columns);
  op.rows.scores[row] = sum_of_lanes(score) / static_cast<float>(op.rows.columns);
}

double add_up(Summand summand, ConstFloats values) {
  constexpr Index kRun = 4096;  // Short enough for fp32 to lose little.
  double total = 0;
  for (Index begin = 0; begin < std::ssize(values); begin += kRun) {
    const Index end = std::min(begin + kRun, std::ssize(values));
    WideSum sum;
    const auto add = [&](const float* group, auto at) HWY_ATTR {
      const Real value = at.load(group);
      sum.add(at.offset, summand == Summand::kSquare ? value * value : value);
    };
    Index group = begin;
    for (; group + WideSum::kWidth <= end; group += WideSum::kWidth) {
#pragma GCC unroll 16
      for (Index i = 0; i < WideSum::kWidth; i += kLanes) add(&values[group], Whole{i});
    }
    for_lanes({0, end - group}, [&](auto at) HWY_ATTR { add(&values[group], at); });
    total += sum.total();
  }
  return total;
}

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {
namespace {

HWY_EXPORT(softmax_row);
HWY_EXPORT(distance_row);
HWY_EXPORT(add_up);

template <class Task>
void for_loss_rows(ThreadPool& pool, const LossRows& rows, const Task& task) {
  pool.for_tiles(std::ssize(rows.losses), ceil_div(kTaskValues, rows.columns), [&](Range range) {
    for (Index row = range.begin; row < range.end; ++row) task(row);
  });
}

}  // namespace

void run(ThreadPool& pool, const SoftmaxLoss& op) {
  for_loss_rows(pool, op.rows, [&](Index row) { HWY_DYNAMIC_DISPATCH(softmax_row)(op, row); });
}

void run(ThreadPool& pool, const DistanceLoss& op) {
  for_loss_rows(pool, op.rows, [&](Index row) { HWY_DYNAMIC_DISPATCH(distance_row)(op, row); });
}

void run(ThreadPool& pool, const AddUp& op) {
  std::array<double, 256> parts;
  const Index length = std::ssize(op.values);
  const Index count = std::min(ceil_div(length, kTaskValues), std::ssize(parts));
  pool.for_each(count, [&](Index part) {
    const Range range = piece_of({0, length}, part, count, kBlock);
    parts[part] = HWY_DYNAMIC_DISPATCH(add_up)(op.summand, slice(op.values, range));
  });
  *op.total += std::accumulate(parts.begin(), parts.begin() + count, 0.0);
}

}  // namespace lockstep::ops::cpu
#endif
