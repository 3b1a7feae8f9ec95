#include "src/train/stepper.h"

#include <cmath>
#include <utility>

#include "ops/base/clock.h"
#include "ops/base/trace.h"
#include "src/sync/touched_rows.h"

namespace lockstep {
namespace {

// The codecs square a rotated block's values in fp32, which would overflow not far above this.
constexpr double kLargestSquares = 1e24;

}  // namespace

Stepper::Stepper(const World& world, Backend backend, const TrainSettings& settings,
                 const ExchangePlan& plan, Replica& replica, const Dataset& data)
    : world_(world),
      settings_(settings),
      plan_(plan),
      replica_(replica),
      data_(data),
      epoch_size_(settings.epoch_size > 0 ? settings.epoch_size : data.size()),
      piece_(piece_size(settings, plan, replica.task, epoch_size_)),
      optimizer_(settings.optimizer, replica.model.parameters(), replica.device, *replica.stream),
      voter_(settings.optimizer.by_vote ? std::make_unique<Voter>(world, settings.optimizer, plan,
                                                                  replica.model.parameters(),
                                                                  replica.device, *replica.stream)
                                        : nullptr),
      reducer_(world, backend, replica, plan, voter_.get()),
      records_(replica.device, plan.turns()),
      my_records_(replica.device, plan.turns()),
      records_copied_(replica.device.make_event()),
      all_records_(static_cast<size_t>(plan.turns()) * plan.ranks()) {}

Index Stepper::piece_size(const TrainSettings& settings, const ExchangePlan& plan, const Task& task,
                          Index epoch_size) {
  const Index shard =
      ceil_div(task.streams ? settings.batch : std::min(settings.batch, epoch_size), plan.shards());
  return settings.micro_batch > 0 ? std::min(shard, settings.micro_batch) : shard;
}

StepResult Stepper::step(TrainState& position, double rate, unsigned requests) {
  Stream& stream = *replica_.stream;
  const TraceSpan whole(stream.trace, Activity::kOther, "step");
  auto charge = [last = now()](double& part) mutable {
    const double since = std::exchange(last, now());
    part += last - since;
  };
  predictions_ = selection(position, batch_at(position)).weight();
  agree_on_rows(position);
  charge(times_.data);
  stream.zero(records_.span());
  for (int pass = 0; pass < plan_.turns(); ++pass) {
    if (pass > 0) reducer_.finish_pass();
    charge(times_.waiting);
    Record* record = &records_.span()[pass];
    reducer_.begin_pass(pass, settings_.key(Purpose::kCodec).with(position.step), &record->squares);
    work_on_shard(position, pass, record);
    reducer_.add_rest();
    charge(times_.compute);
  }
  stream.copy(records_.span(), my_records_.span());
  stream.record(*records_copied_);
  const Index samples = batch_at(position).size();
  const TrainState before = std::exchange(position, after_batch(position));
  replica_.loader.prefetch(first_piece(position, shard_of(batch_at(position), 0)));
  charge(times_.data);

  {
    const TraceSpan span(stream, Activity::kWaiting, "device wait");
    reducer_.progress_until(*records_copied_);
  }
  charge(times_.compute);
  my_records_.span().front().requests = requests;
  world_.start_gather(std::as_bytes(my_records_.span()),
                      std::as_writable_bytes(std::span(all_records_)));
  reducer_.finish_pass();
  {
    const TraceSpan span(stream, Activity::kWaiting, "record wait");
    world_.finish_gather();
  }
  charge(times_.waiting);

  double coded_squares = 0;
  StepResult result = merge_records(coded_squares);
  result.samples = predictions_;
  if (result.bad_shard < 0) {
    apply(position, rate, coded_squares, samples);
  } else {
    skip(before, position, result);
  }
  charge(times_.update);
  return result;
}

void Stepper::agree_on_rows(const TrainState& position) {
  const std::vector<Parameter*>& tables = replica_.model.parameters().tables();
  if (tables.empty()) return;
  const TraceSpan span(replica_.stream->trace, Activity::kData, "row ids");
  for (Parameter* table : tables) table->rows.clear();
  for (int pass = 0; pass < plan_.turns(); ++pass) {
    const Range shard = shard_of(batch_at(position), pass);
    ids_.resize(shard.size() * size_of(replica_.task.input));
    labels_.resize(shard.size() * replica_.task.labels_in_sample());
    selection(position, shard).read({.ids = ids_, .labels = labels_});
    for (const Parameter* table : tables) table->want_rows({ids_, labels_});
  }
  id_bytes_sent_ += unite_rows(world_, tables);
}

void Stepper::apply(TrainState& position, double rate, double coded_squares, Index samples) {
  position.skipped_in_a_row = 0;
  const bool denoises = settings_.optimizer.is_adam() && reducer_.adds_noise();
  SummedGradient gradient =
      reducer_.sum(coded_squares, denoises || (settings_.optimizer.clip_norm > 0 && !voter_));
  gradient.is_noisy = denoises;
  gradient.scale = 1 / loss_scale(position);
  optimizer_.step(gradient, rate, ++position.updates);
  if (voter_) voter_->commit();
  replica_.model.parameters().track_statistics(*replica_.stream, gradient.values, samples);
  if (settings_.precision == Precision::kFp16) position.loss_scale.after_calm_step();
}

void Stepper::skip(const TrainState& before, TrainState& position, StepResult& result) {
  ++position.skipped;
  result.rescaled = settings_.precision == Precision::kFp16 && std::isfinite(result.totals.loss) &&
                    position.loss_scale.after_overflow();
  if (!result.rescaled) {
    ++position.skipped_in_a_row;
    const int culprit = result.bad_shard % plan_.ranks();
    if (world_.rank() == culprit)
      result.bad_place = find_bad_place(before, result.bad_shard / plan_.ranks());
    world_.broadcast(result.bad_place, culprit);
  }
  // What the streams carry may be as bad as the step was.
  for (const Node& node : replica_.model.nodes()) replica_.stream->zero(node.layer->carried());
}

float Stepper::loss_scale(const TrainState& position) const {
  return settings_.precision == Precision::kFp16 ? position.loss_scale.value() : 1;
}

// Takes the shard through the model again, and this time looks at everything on the way.
std::string Stepper::find_bad_place(const TrainState& position, int pass) {
  std::string place;

  const Buffer<LossTotals> totals(replica_.device, 1);
  Pass trip = pass_at(position);
  trip.stream.zero(totals.span());
  trip.probe = [&](const std::string& name, ConstTensor values) {
    if (!place.empty()) return;
    const bool is_gradient = name.starts_with("the gradient");
    double squares = 0;
    for (const double value : read_back(trip.stream, values)) squares += value * value;
    if (is_gradient ? !(squares < kLargestSquares) : !std::isfinite(squares)) place = name;
    if (is_gradient && !std::isfinite(read_back(trip.stream, totals.span())[0].loss))
      place = "the loss";
  };
  run_pieces(position, shard_of(batch_at(position), pass), trip, totals.span().data());
  return place.empty() ? "the gradient as a whole" : place;
}

Pass Stepper::pass_at(const TrainState& position) const {
  return {.stream = *replica_.stream,
          .training = true,
          .key = settings_.key(Purpose::kDropout).with(position.step),
          .continues = replica_.task.streams && position.offset > 0,
          .gradient_scale = loss_scale(position) / static_cast<float>(predictions_)};
}

void Stepper::work_on_shard(const TrainState& position, int pass, Record* record) {
  const Range batch = batch_at(position);
  const Range shard = shard_of(batch, pass);
  if (voter_) {
    const float to_mean =
        shard.empty() ? 0 : static_cast<float>(batch.size()) / static_cast<float>(shard.size());
    voter_->begin_pass(pass, to_mean / loss_scale(position), &record->squares.coded);
  }
  Pass trip = pass_at(position);
  trip.gradient_ready = [this](const Parameter& ready) { reducer_.add(ready); };
  if (!shard.empty()) {
    const Range next_shard = shard_of(batch, pass + 1);
    const TrainState next_step = after_batch(position);
    return run_pieces(position, shard, trip, &record->totals,
                      next_shard.empty() ? first_piece(next_step, shard_of(batch_at(next_step), 0))
                                         : first_piece(position, next_shard));
  }
  const Parameters& parameters = replica_.model.parameters();
  trip.stream.zero(parameters.gradient().first(parameters.exact().end));
  replica_.model.announce_gradients(trip.gradient_ready);  // Every rank must cut the same buckets.
}

void Stepper::run_pieces(const TrainState& position, Range shard, Pass trip, LossTotals* totals,
                         const Selection& afterwards) {
  Model& model = replica_.model;
  const GradientReady at_the_end = std::exchange(trip.gradient_ready, {});
  for (Index begin = shard.begin; begin < shard.end; begin += piece_) {
    const Range places{begin, std::min(begin + piece_, shard.end)};
    const Batch samples = replica_.loader.fetch(selection(position, places));
    replica_.loader.read_ahead(
        places.end < shard.end ? first_piece(position, {places.end, shard.end}) : afterwards);
    trip.samples = samples.samples;
    trip.tokens = samples.tokens;
    trip.first_sample = begin - position.offset;
    trip.accumulate = begin > shard.begin;
    if (places.end == shard.end) trip.gradient_ready = at_the_end;
    const ConstTensor outputs = model.forward(trip, samples.inputs);
    replica_.loss.add(trip.stream, samples, outputs, totals, model.output_gradient(trip.samples),
                      trip.gradient_scale);
    model.backward(trip);
  }
}

StepResult Stepper::merge_records(double& coded_squares) const {
  StepResult result;
  for (int shard = 0; shard < plan_.shards(); ++shard) {
    const Record& record =
        all_records_[shard % plan_.ranks() * plan_.turns() + shard / plan_.ranks()];
    result.totals += record.totals;
    result.requests |= record.requests;
    coded_squares += record.squares.coded;
    const bool finite = std::isfinite(record.totals.loss) &&
                        record.squares.coded + record.squares.exact < kLargestSquares;
    if (!finite && result.bad_shard < 0) result.bad_shard = shard;
  }
  return result;
}

Selection Stepper::first_piece(const TrainState& position, Range places) const {
  return selection(position, {places.begin, std::min(places.begin + piece_, places.end)});
}

std::set<PassShape> Stepper::passes() const {
  std::set<PassShape> shapes;
  for (const Index offset : {Index{0}, (epoch_size_ - 1) / settings_.batch * settings_.batch}) {
    for (int shard = 0; shard < plan_.shards(); ++shard) {
      const Index samples = places_of_shard(batch_at({.offset = offset}), shard).size();
      for (Index done = 0; done < samples; done += piece_)
        shapes.insert({std::min(piece_, samples - done), true, done > 0});
    }
  }
  return shapes;
}

Range Stepper::batch_at(const TrainState& position) const {
  return {position.offset, std::min(position.offset + settings_.batch, epoch_size_)};
}

TrainState Stepper::after_batch(TrainState position) const {
  ++position.step;
  position.offset = batch_at(position).end % epoch_size_;
  if (position.offset == 0) ++position.epochs_done;
  return position;
}

Range Stepper::shard_of(Range batch, int pass) const {
  return places_of_shard(batch, pass * plan_.ranks() + world_.rank());
}

Range Stepper::places_of_shard(Range batch, int shard) const {
  if (shard >= plan_.shards()) return {};
  if (!replica_.task.streams) return piece_of(batch, shard, plan_.shards());
  // A stream stays with its shard in a short batch too.
  const Range own = piece_of({batch.begin, batch.begin + settings_.batch}, shard, plan_.shards());
  return {std::min(own.begin, batch.end), std::min(own.end, batch.end)};
}

Selection Stepper::selection(const TrainState& position, Range places) const {
  const Index before = position.epochs_done * epoch_size_;
  return {&data_,
          settings_.key(Purpose::kOrder),
          {before + places.begin, before + places.end},
          replica_.task.streams ? settings_.batch : 0};
}

}  // namespace lockstep
