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

Index rows_in(const Parameter& matrix) { return matrix.range.size() / matrix.shape.back(); }
Index shorter_side(const Parameter& matrix) {
  return std::min(rows_in(matrix), matrix.shape.back());
}

Muon::Matrices in_flat_order(const Parameters& parameters) {
  Muon::Matrices all(parameters.all().begin(), parameters.all().end());
  std::ranges::sort(all, {}, [](const Parameter* parameter) { return parameter->range.begin; });
  return all;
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
    : parameters_(parameters),
      stream_(stream),
      type_(device.multiplies(DType::kBf16) ? DType::kBf16 : DType::kFp32) {
  const bool has_cpu = std::ranges::count(group.all_gather(char{device.is_host()}), 1) > 0;
  for (const Matrices& batch : batches_of(parameters, has_cpu))
    batches_.push_back({batch, evenly_spaced_runs(batch),
                        !parameters.held().within(batch.front()->range).empty()});
  bool follows_matrix = false;
  for (const Parameter* parameter : in_flat_order(parameters)) {
    const bool goes_on = std::exchange(follows_matrix, takes(*parameter));
    if (!takes(*parameter)) continue;
    if (!goes_on) ranges_.push_back(parameter->range);
    ranges_.back().end = round_up(parameter->range.end, 16);
  }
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
  if (parameters.partition().is_on()) return;
  ProcessGroup sharers = sharers_in(group, backend, device);
  if (sharers.size() == 1) return;
  sharers_.emplace(std::move(sharers), device,
                   backend == Backend::kAuto ? Backend::kNetwork : backend);
  share_out();
}

std::vector<Muon::Matrices> Muon::batches_of(const Parameters& parameters, bool on_cpu) {
  std::map<std::pair<Index, Index>, Matrices> by_shape;
  for (const Parameter* parameter : in_flat_order(parameters)) {
    if (takes(*parameter))
      by_shape[{rows_in(*parameter), parameter->shape.back()}].push_back(parameter);
  }
  std::vector<Matrices> batches;
  for (const auto& [shape, alike] : by_shape) {
    // A CPU has no launches to save, and keeps a single matrix in its cache.
    const Index most =
        on_cpu ? 1 : std::max<Index>(1, kMostBatchValues / (shape.first * shape.second));
    const Index count = ceil_div(std::ssize(alike), most);
    for (Index i = 0; i < count; ++i) {
      const Range some = piece_of({0, std::ssize(alike)}, i, count);
      batches.emplace_back(alike.begin() + some.begin, alike.begin() + some.end);
    }
  }
  std::ranges::sort(batches, {}, [](const Matrices& batch) { return batch.front()->range.begin; });
  return batches;
}

double Muon::cost_of(const Matrices& batch) {
  const auto side = static_cast<double>(shorter_side(*batch.front()));
  return static_cast<double>(batch.size()) * side *
         (2 * static_cast<double>(batch.front()->range.size()) + side * side);
}

// Each rank takes batches that lie side by side, and one broadcast serves its adjacent matrices.
void Muon::share_out() {
  const ProcessGroup& group = sharers_.value().group();
  double total = 0;
  for (const MatrixBatch& batch : batches_) total += cost_of(batch.matrices);
  double dealt = 0;
  std::map<const Parameter*, int> rank_of;
  for (MatrixBatch& batch : batches_) {
    const auto rank =
        static_cast<int>((dealt + cost_of(batch.matrices) / 2) / total * group.size());
    dealt += cost_of(batch.matrices);
    batch.is_mine = rank == group.rank();
    for (const Parameter* matrix : batch.matrices) rank_of[matrix] = rank;
  }
  bool follows_matrix = false;
  for (const Parameter* parameter : in_flat_order(parameters_)) {
    const bool goes_on = std::exchange(follows_matrix, takes(*parameter));
    if (!takes(*parameter)) continue;
    const int rank = rank_of.at(parameter);
    if (!goes_on || shares_.back().rank != rank) shares_.push_back({parameter->range, rank});
    shares_.back().range.end = parameter->range.end;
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
    if (!batch.is_mine) continue;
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
    if (batch.is_mine || sharers_) apply(batch, directions, rate, decay);
  }
}

void Muon::apply(const MatrixBatch& batch, Floats directions, float rate, float decay) const {
  const Tensor& shape = batch.matrices.front()->values;
  const float step =
      -rate * kAdamLikeSize * std::sqrt(static_cast<float>(std::max(shape.rows, shape.columns)));
  for (const Range whole : batch.runs) {
    // Master weights that are divided lie closer together than their gradients.
    for_each_piece(
        whole.size(), parameters_.partition().divides_master ? 1 : whole.size(), [&](Range some) {
          const Range run{whole.begin + some.begin, whole.begin + some.end};
          const Parameter& first = *batch.matrices[run.begin];
          const Tensor weights = batch.rows_of(run, parameters_.master(first.range));
          stream_.run(ops::Axpby{
              weights, step, batch.rows_of(run, slice(directions, first.range)), 1 - rate * decay,
              weights, first.working.is_16_bit() ? batch.rows_of(run, first.working) : Tensor()});
        });
  }
}

}  // namespace lockstep
