#include "src/optim/muon.h"

#include <cmath>
#include <map>

namespace lockstep {
namespace {

constexpr int kNewtonSchulzSteps = 5;
constexpr std::array kQuintic{3.4445F, -4.7750F, 2.0315F};
constexpr float kAdamLikeSize = 0.2F;  // The root mean square of a usual step of AdamW.
// A batch of so many values fills a GPU, and takes at most 128 MiB of scratch in bf16. Larger ones
// would leave fewer for the ranks to share.
constexpr Index kMostBatchValues = Index{1} << 24;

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
  const std::vector<std::string> models = group.all_gather(device.model());
  if (std::ranges::count(models, models.front()) < group.size()) return group;
  const bool is_fast = device.is_host() || backend == Backend::kNccl;
  return is_fast ? group.split(group.topology().node_of[group.rank()]) : ProcessGroup();
}

std::vector<Range> evenly_spaced_runs(const std::vector<const Parameter*>& matrices) {
  const auto gap_before = [&](Index i) {
    return matrices[i]->range.begin - matrices[i - 1]->range.begin;
  };
  std::vector<Range> runs{{0, 1}};
  for (Index i = 1; i < std::ssize(matrices); ++i) {
    if (runs.back().size() > 1 && gap_before(i) != gap_before(i - 1)) runs.push_back({i, i});
    ++runs.back().end;
  }
  return runs;
}

}  // namespace

Tensor Muon::MatrixBatch::rows_of(Range run, const Tensor& first) const {
  Tensor rows(first.data, first.type, run.size(), first.size());
  if (run.size() > 1)
    rows.stride = matrices[run.begin + 1]->range.begin - matrices[run.begin]->range.begin;
  return rows;
}

Muon::Muon(const Parameters& parameters, const ProcessGroup& group, Backend backend, Device& device,
           Stream& stream)
    : stream_(stream), type_(device.multiplies(DType::kBf16) ? DType::kBf16 : DType::kFp32) {
  std::vector<Parameter*> all = parameters.all();
  std::ranges::sort(all, {}, [](const Parameter* parameter) { return parameter->range.begin; });
  // A CPU has no launches to save, and keeps a single matrix in its cache.
  const bool has_cpu = std::ranges::count(group.all_gather(char{device.is_host()}), 1) > 0;
  form_batches(all, has_cpu ? 0 : kMostBatchValues);
  Index matrices = 0;
  Index values = 0;
  Index gram_values = 0;
  for (const MatrixBatch& batch : batches_) {
    const Parameter& first = *batch.matrices.front();
    matrices += batch.count();
    values = std::max(values, batch.count() * first.range.size());
    gram_values = std::max(gram_values, batch.count() * shorter_side(first) * shorter_side(first));
  }
  squares_ = {device, matrices};
  iterate_ = {device, values * element_bytes(type_)};
  gram_ = {device, gram_values * element_bytes(type_)};
  product_ = {device, values};
  if (ProcessGroup sharers = sharers_in(group, backend, device); sharers.size() > 1)
    sharers_.emplace(std::move(sharers), device,
                     backend == Backend::kAuto ? Backend::kNetwork : backend);
  share_out(all);
}

void Muon::form_batches(const std::vector<Parameter*>& in_order, Index most_values) {
  std::map<std::pair<Index, Index>, std::vector<const Parameter*>> by_shape;
  for (const Parameter* parameter : in_order) {
    if (takes(*parameter))
      by_shape[{parameter->values.rows, parameter->values.columns}].push_back(parameter);
  }
  for (const auto& [shape, alike] : by_shape) {
    const Index most = std::max<Index>(1, most_values / (shape.first * shape.second));
    const Index count = ceil_div(std::ssize(alike), most);
    for (Index i = 0; i < count; ++i) {
      const Range some = piece_of({0, std::ssize(alike)}, i, count);
      MatrixBatch& batch = batches_.emplace_back();
      batch.matrices.assign(alike.begin() + some.begin, alike.begin() + some.end);
      batch.runs = evenly_spaced_runs(batch.matrices);
    }
  }
  std::ranges::sort(batches_, {},
                    [](const MatrixBatch& batch) { return batch.matrices.front()->range.begin; });
}

// Each rank takes batches that lie side by side, and one broadcast serves its adjacent matrices.
void Muon::share_out(const std::vector<Parameter*>& in_order) {
  const int ranks = sharers_ ? sharers_->group().size() : 1;
  const auto cost_of_all = [](const MatrixBatch& batch) {
    return static_cast<double>(batch.count()) * cost_of(*batch.matrices.front());
  };
  double total = 0;
  for (const MatrixBatch& batch : batches_) total += cost_of_all(batch);
  double dealt = 0;
  std::map<const Parameter*, int> rank_of;
  for (MatrixBatch& batch : batches_) {
    batch.rank = static_cast<int>((dealt + cost_of_all(batch) / 2) / total * ranks);
    dealt += cost_of_all(batch);
    for (const Parameter* matrix : batch.matrices) rank_of[matrix] = batch.rank;
  }
  bool follows_matrix = false;
  for (const Parameter* parameter : in_order) {
    const bool goes_on = std::exchange(follows_matrix, takes(*parameter));
    if (!takes(*parameter)) continue;
    const int rank = rank_of.at(parameter);
    if (!goes_on) ranges_.push_back(parameter->range);
    if (!goes_on || shares_.back().rank != rank) shares_.push_back({parameter->range, rank});
    ranges_.back().end = shares_.back().range.end = parameter->range.end;
  }
}

// X becomes aX + (bA + cA^2)X, where A = XX' is taken along the shorter side.
void Muon::orthogonalize(const MatrixBatch& batch, Floats directions, const double* squares) {
  const Tensor& shape = batch.matrices.front()->values;
  const bool is_wide = shape.rows <= shape.columns;
  const Index side = std::min(shape.rows, shape.columns);
  // These have a row for each matrix.
  auto* const floats = reinterpret_cast<std::byte*>(product_.span().data());
  const Tensor xs(iterate_.span().data(), type_, batch.count(), shape.size());
  const Tensor grams(gram_.span().data(), type_, batch.count(), side * side);
  const Tensor squared_grams(floats, DType::kFp32, batch.count(), side * side);
  const Tensor products(floats, DType::kFp32, batch.count(), shape.size());
  const Tensor x = xs.row(0).with_columns(shape.columns);
  const Tensor gram = grams.row(0).with_columns(side);

  const auto multiply = [&](const ops::Operand& left, const ops::Operand& right,
                            const Tensor& outs) {
    stream_.run(ops::Matmul{.left = left,
                            .right = right,
                            .out = outs.row(0).with_columns(right.columns()),
                            .batch = batch.count(),
                            .next = {left.matrix.size(), right.matrix.size(), outs.columns}});
  };
  const auto directions_of = [&](Range run) {
    return batch.rows_of(run, slice(directions, batch.matrices[run.begin]->range));
  };
  for (const Range run : batch.runs) {
    stream_.run(ops::Axpby{
        .out = xs.row_range(run), .x = directions_of(run), .squares = squares + run.begin});
  }
  for (int step = 1; step <= kNewtonSchulzSteps; ++step) {
    multiply({x, !is_wide}, {x, is_wide}, grams);
    multiply({gram}, {gram}, squared_grams);
    stream_.run(ops::Axpby{grams, kQuintic[1], grams, kQuintic[2], squared_grams});
    is_wide ? multiply({gram}, {x}, products) : multiply({x}, {gram}, products);
    if (step < kNewtonSchulzSteps) stream_.run(ops::Axpby{xs, kQuintic[0], xs, 1, products});
  }
  for (const Range run : batch.runs) {
    stream_.run(
        ops::Axpby{directions_of(run), kQuintic[0], xs.row_range(run), 1, products.row_range(run)});
  }
}

void Muon::step(Floats directions, float rate, float decay) {
  if (batches_.empty()) return;
  stream_.zero(squares_.span());
  double* squares = squares_.span().data();
  for (const MatrixBatch& batch : batches_) {
    if (sharers_ && batch.rank != sharers_->group().rank()) continue;
    for (const Parameter* matrix : batch.matrices)
      stream_.run(
          ops::ReduceSum{ops::Summand::kSquare, slice(directions, matrix->range), squares++});
    orthogonalize(batch, directions, squares - batch.count());
  }
  if (sharers_) {
    std::optional<Communicator::Handle> all;
    for (const auto& [range, rank] : shares_)
      all = sharers_->broadcast(slice(directions, range), rank, stream_);
    if (all) all->wait();
  }
  for (const MatrixBatch& batch : batches_) {
    for (const Range run : batch.runs) {
      const Parameter& first = *batch.matrices[run.begin];
      const Tensor weights = batch.rows_of(run, first.values);
      const auto longer_side =
          static_cast<float>(std::max(first.values.rows, first.values.columns));
      stream_.run(
          ops::Axpby{weights, -rate * kAdamLikeSize * std::sqrt(longer_side),
                     batch.rows_of(run, slice(directions, first.range)), 1 - rate * decay, weights,
                     first.working.is_16_bit() ? batch.rows_of(run, first.working) : Tensor()});
    }
  }
}

}  // namespace lockstep
