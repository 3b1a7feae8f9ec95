#include "src/optim/muon.h"

#include <cmath>

namespace lockstep {
namespace {

constexpr int kNewtonSchulzSteps = 5;
constexpr std::array kQuintic{3.4445F, -4.7750F, 2.0315F};
constexpr float kAdamLikeSize = 0.2F;  // The root mean square of a usual step of AdamW.

Index shorter_side(const Parameter& matrix) {
  return std::min(matrix.values.rows, matrix.values.columns);
}

double cost_of(const Parameter& matrix) {
  const auto side = static_cast<double>(shorter_side(matrix));
  return side * (2 * static_cast<double>(matrix.range.size()) + side * side);
}

// Sending a result beats working it out only through a node's memory or NVLink. Unlike processors
// would round differently, so then each result must be worked out once, however slow the link.
ProcessGroup sharers_in(const ProcessGroup& group, Backend backend, const Device& device) {
  const std::vector<std::string> models = group.gather(device.model());
  if (std::ranges::count(models, models.front()) < group.size()) return group;
  const bool is_fast = device.is_host() || backend == Backend::kNccl;
  return is_fast ? group.split(group.topology().node_of[group.rank()]) : ProcessGroup();
}

}  // namespace

Muon::Muon(const Parameters& parameters, const ProcessGroup& group, Backend backend, Device& device,
           Stream& stream)
    : stream_(stream), type_(device.multiplies(DType::kBf16) ? DType::kBf16 : DType::kFp32) {
  std::vector<Parameter*> all = parameters.all();
  std::ranges::sort(all, {}, [](const Parameter* parameter) { return parameter->range.begin; });
  Index largest = 0;
  Index widest = 0;
  for (const Parameter* parameter : all) {
    if (!takes(*parameter)) continue;
    matrices_.push_back(parameter);
    largest = std::max(largest, parameter->range.size());
    widest = std::max(widest, shorter_side(*parameter));
  }
  squares_ = {device, std::ssize(matrices_)};
  iterate_ = {device, largest * element_bytes(type_)};
  gram_ = {device, widest * widest * element_bytes(type_)};
  product_ = {device, largest};
  if (ProcessGroup sharers = sharers_in(group, backend, device); sharers.size() > 1)
    sharers_.emplace(std::move(sharers), device,
                     backend == Backend::kAuto ? Backend::kNetwork : backend);
  share_out(all);
}

// Each rank takes matrices that lie side by side, so that few broadcasts are needed.
void Muon::share_out(const std::vector<Parameter*>& in_order) {
  const ProcessGroup sharers = sharers_ ? sharers_->group() : ProcessGroup();
  double total = 0;
  for (const Parameter* matrix : matrices_) total += cost_of(*matrix);
  double dealt = 0;
  bool follows_matrix = false;
  for (const Parameter* parameter : in_order) {
    const bool goes_on = std::exchange(follows_matrix, takes(*parameter));
    if (!takes(*parameter)) continue;
    const int rank = static_cast<int>((dealt + cost_of(*parameter) / 2) / total * sharers.size());
    dealt += cost_of(*parameter);
    is_mine_.push_back(rank == sharers.rank());
    if (!goes_on) ranges_.push_back(parameter->range);
    if (!goes_on || shares_.back().rank != rank) shares_.push_back({parameter->range, rank});
    ranges_.back().end = shares_.back().range.end = parameter->range.end;
  }
}

// X becomes aX + (bA + cA^2)X, where A = XX' is taken along the shorter side.
void Muon::orthogonalize(const Tensor& matrix, const double* squares) {
  const bool is_wide = matrix.rows <= matrix.columns;
  const Index side = std::min(matrix.rows, matrix.columns);
  const Tensor x(iterate_.span().data(), type_, matrix.rows, matrix.columns);
  const Tensor gram(gram_.span().data(), type_, side, side);
  const Tensor square = Tensor(product_.first(side * side)).with_columns(side);
  const Tensor product = Tensor(product_.first(matrix.size())).with_columns(matrix.columns);
  stream_.run(ops::Combine{.out = x.flat(), .x = matrix.flat(), .squares = squares});
  for (int step = 1; step <= kNewtonSchulzSteps; ++step) {
    stream_.run(ops::Matmul{{x, !is_wide}, {x, is_wide}, gram});
    stream_.run(ops::Matmul{{gram}, {gram}, square});
    stream_.run(ops::Combine{gram.flat(), kQuintic[1], gram.flat(), kQuintic[2], square.flat()});
    stream_.run(is_wide ? ops::Matmul{{gram}, {x}, product} : ops::Matmul{{x}, {gram}, product});
    stream_.run(ops::Combine{(step < kNewtonSchulzSteps ? x : matrix).flat(), kQuintic[0], x.flat(),
                             1, product.flat()});
  }
}

void Muon::step(Floats directions, float rate, float decay) {
  if (matrices_.empty()) return;
  stream_.zero(squares_.span());
  for (size_t i = 0; i < matrices_.size(); ++i) {
    if (!is_mine_[i]) continue;
    const Tensor direction = slice(directions, matrices_[i]->range);
    stream_.run(ops::AddUp{ops::Summand::kSquare, direction, &squares_.span()[i]});
    orthogonalize(direction.with_columns(matrices_[i]->values.columns), &squares_.span()[i]);
  }
  if (sharers_) {
    std::optional<Communicator::Handle> all;
    for (const auto& [range, rank] : shares_)
      all = sharers_->broadcast(slice(directions, range), rank, stream_);
    if (all) all->wait();
  }
  for (const Parameter* matrix : matrices_) {
    const Tensor weights = matrix->values.flat();
    const auto longer_side =
        static_cast<float>(std::max(matrix->values.rows, matrix->values.columns));
    stream_.run(ops::Combine{weights, -rate * kAdamLikeSize * std::sqrt(longer_side),
                             slice(directions, matrix->range), 1 - rate * decay, weights,
                             matrix->working.is_16_bit() ? matrix->working.flat() : Tensor()});
  }
}

}  // namespace lockstep
