#include "src/sync/reducer.h"

#include <cmath>
#include <cstring>
#include <thread>

#include "ops/base/trace.h"

namespace lockstep {
namespace {

// Smaller buckets would cost more in messages than they gain by leaving early. NVLink needs tens of
// megabytes under way before their time outweighs that of the launches.
Index smallest_bucket(const Device& device) { return Index{1} << (device.is_host() ? 17 : 23); }

}  // namespace

Reducer::Reducer(SyncContext context, const OptimizerSettings& optimizer,
                 std::function<bool()> also_progress, Communicator* node)
    : context_(std::move(context)),
      correction_(plan_.exchanges() ? norm_correction(plan_.compressed, plan_.topology)
                                    : NormCorrection()),
      denoises_(optimizer.is_adam() && (correction_.noise > 0 || correction_.weight < 1)),
      clips_(optimizer.clip_norm > 0),
      separate_sum_(context_.device, plan_.turns() > 1 ? std::ssize(parameters_.gradient()) : 0),
      communicator_(plan_.connect(context_.group, context_.device, context_.backend)),
      also_progress_(std::move(also_progress)),
      node_(node),
      touched_rows_(context_.group, parameters_.tables()),
      records_(context_.device, plan_.turns()),
      host_records_(context_.device, plan_.turns()),
      block_squares_(context_.device, parameters_.fp32().begin / kBlock),
      sum_squares_(context_.device, 2),
      host_sum_squares_(context_.device, 2),
      records_copied_(context_.device.make_event()),
      squares_copied_(context_.device.make_event()) {
  if (plan_.compressed.codec == Codec::kVote) vote_.emplace(context_, optimizer);
  if (plan_.compressed.codec == Codec::kFp32 && plan_.shards() == plan_.ranks()) {
    const Floats registered = communicator_.register_buffer(std::ssize(parameters_.gradient()));
    if (!registered.empty()) context_.parameters.keep_gradient_in(registered);
  }
  // A CPU moves the exchange along between the tiles of its products, so that no thread spins.
  context_.device.set_progress_callback([this] {
    while (progress()) {
    }
  });
}

void Reducer::begin_step(const Step& step) {
  step_ = step;
  stream_.zero(records_.span());
}

LossTotals* Reducer::begin_shard(int turn, Index samples) {
  wait_for_buckets();
  turn_ = turn;
  sent_end_ = 0;
  Record& record = records_.span()[turn];
  if (vote_)
    vote_->begin_shard(turn, samples, step_.samples, step_.loss_scale, &record.compressed_squares);
  if (is_below_16_bits(plan_.compressed.codec))
    parameters_.clear_padding(stream_, parameters_.gradient());
  for (const Parameter* table : parameters_.tables())
    stream_.zero(slice(parameters_.gradient(), table->used_gradient()));
  return &record.totals;
}

Range bucket_until(const Parameter& ready, Index sent_end, const Parameters& parameters,
                   const Device& device) {
  const Range bucket{sent_end, ready.range.end / kBlock * kBlock};
  const bool leaves =
      ready.range.end <= parameters.compressed().end && bucket.size() >= smallest_bucket(device);
  return {sent_end, leaves ? bucket.end : sent_end};
}

void Reducer::add(const Parameter& ready) {
  Record& record = records_.span()[turn_];
  if (ready.role == Parameter::Role::kTable) {
    measure(ready.used_gradient(), &record.other_squares);
    return send(plan_.for_tables(), ready.used_gradient());
  }
  // What does not leave here leaves in end_shard.
  const Range bucket = bucket_until(ready, sent_end_, parameters_, context_.device);
  if (bucket.empty() || (vote_ && vote_->needs_whole_gradient())) return;
  measure(bucket, &record.compressed_squares);
  send(plan_.compressed, bucket);
  sent_end_ = bucket.end;
}

void Reducer::end_shard() {
  Record& record = records_.span()[turn_];
  const Range rest{sent_end_, parameters_.compressed().end};
  measure(rest, &record.compressed_squares);
  measure({rest.end, parameters_.trained().end}, &record.other_squares);
  send(plan_.compressed, rest);
  send(plan_.for_min_4bit(), parameters_.min_4bit());
  send(plan_.fp32, parameters_.fp32());
  if (turn_ + 1 < plan_.turns()) return;
  stream_.copy(records_.span(), host_records_.span());
  stream_.record(*records_copied_);
}

void Reducer::measure(Range bucket, double* squares) {
  const TraceSpan span(stream_, Activity::kCompute, "gradient norm");
  stream_.run(
      ops::ReduceSum{ops::Summand::kSquare, slice(parameters_.gradient(), bucket), squares});
}

void Reducer::send(const Method& method, Range bucket) {
  if (bucket.empty()) return;
  if (vote_) vote_->replace_gradient(bucket);
  if (!plan_.exchanges()) return;
  const auto reduction_of = [&](Range range) {
    return Reduction{method,
                     slice(parameters_.gradient(), range),
                     slice(output(), range),
                     step_.key,
                     range.begin / kBlock,
                     turn_};
  };
  const Partition& partition = parameters_.partition();
  if (!partition.scatters || bucket.begin >= parameters_.fp32().begin) {
    under_way_ = communicator_.allreduce(reduction_of(bucket), stream_);
    return;
  }
  // The partition's spans are the bucket's segments. Neighbours of one kind share a call.
  auto first =
      std::ranges::lower_bound(partition.spans, bucket.begin, {},
                               [](const Partition::Span& span) { return span.range.begin; });
  for (Index end = bucket.begin; end < bucket.end;) {
    const auto last = std::find_if(first, partition.spans.end(), [&](const Partition::Span& span) {
      return span.owner != first->owner || span.range.end > bucket.end;
    });
    if (first == last || first->range.begin != end)
      fail("the partition does not follow the buckets.");
    const Reduction run = reduction_of({end, std::prev(last)->range.end});
    under_way_ = first->owner == Partition::kEvenly ? communicator_.reduce_scatter(run, stream_)
                                                    : communicator_.allreduce(run, stream_);
    end += std::ssize(run.output);
    first = last;
  }
}

bool Reducer::progress() {
  const bool other_moved = also_progress_();
  return communicator_.progress() || other_moved;
}

void Reducer::progress_until(Event& event) {
  // Only MPI through the host needs this. For NCCL nothing is left to do, and the wait polls it.
  constexpr double kLongest = 1;
  for (const double start = now(); !event.reached() && now() - start < kLongest;) {
    // NCCL's proxy thread, the loader and the saver may be waiting for this core.
    if (!progress()) std::this_thread::yield();
  }
  event.synchronize();
}

void Reducer::wait_for_device() {
  const TraceSpan span(stream_, Activity::kWaiting, "device wait");
  progress_until(*records_copied_);
}

// After this, work on the stream may read the sum and overwrite the gradient.
void Reducer::wait_for_buckets() {
  if (under_way_) under_way_->wait();
  under_way_.reset();
}

Reducer::Result Reducer::finish(unsigned requests) {
  host_records_.span().front().requests = requests;
  my_message_.assign(reinterpret_cast<const char*>(host_records_.span().data()),
                     host_records_.span().size_bytes());
  my_message_ += touched_rows_.message_ahead();
  all_messages_.resize(my_message_.size() * plan_.ranks());
  context_.group.start_all_gather(std::as_bytes(std::span(my_message_)),
                                  std::as_writable_bytes(std::span(all_messages_)));
  wait_for_buckets();
  Result result = merge_records();
  if (result.bad_shard >= 0 || (result.requests & kDropRequest) != 0) return result;
  if (plan_.exchanges() && is_below_16_bits(plan_.compressed.codec))
    parameters_.clear_unused(stream_, output());
  result.sum = summed_gradient();
  if (vote_) vote_->keep_momenta();
  return result;
}

Reducer::Result Reducer::merge_records() {
  const TraceSpan span(stream_, Activity::kWaiting, "record wait");
  context_.group.finish_all_gather();
  const auto message_of = [&](int rank) {
    return std::string_view(all_messages_).substr(rank * my_message_.size(), my_message_.size());
  };
  for (int rank = 0; rank < plan_.ranks(); ++rank)
    touched_rows_.receive_ahead(message_of(rank).substr(host_records_.span().size_bytes()));
  Result result;
  merged_ = {};
  for (int shard = 0; shard < plan_.shards(); ++shard) {
    Record record;
    std::memcpy(&record, &message_of(shard % plan_.ranks())[shard / plan_.ranks() * sizeof(Record)],
                sizeof(Record));
    result.totals += record.totals;
    result.requests |= record.requests;
    merged_.compressed_squares += record.compressed_squares;
    merged_.other_squares += record.other_squares;
    const bool is_finite = std::isfinite(record.totals.loss) &&
                           record.compressed_squares + record.other_squares < kLargestSquares;
    if (!is_finite && result.bad_shard < 0) result.bad_shard = shard;
  }
  return result;
}

// The norm is taken block by block, so that it has the same bits however the ranks divide the sum.
void Reducer::square_blocks() {
  const auto square = [&](Range range) {
    if (!range.empty())
      stream_.run(ops::RowSquares{ConstTensor(slice(output(), range)).with_columns(kBlock),
                                  block_squares_[{range.begin / kBlock, range.end / kBlock}]});
  };
  const Partition& partition = parameters_.partition();
  const Range large{0, parameters_.fp32().begin};
  if (!partition.scatters) return square(large);
  stream_.zero(block_squares_.span());
  for (const auto& [range, owner] : partition.owners_in(large)) {
    if (std::max(owner, 0) == partition.member) square(range);
  }
  node_->allreduce({{}, block_squares_.span(), block_squares_.span()}, stream_).wait();
}

SummedGradient Reducer::summed_gradient() {
  SummedGradient sum{.values = output(), .scale = 1 / step_.loss_scale, .is_noisy = denoises_};
  const bool reports_norm = context_.group.is_leader() && plan_.exchanges();
  if (vote_ || !(denoises_ || clips_ || reports_norm || parameters_.partition().scatters))
    return sum;
  double* squares = sum_squares_.span().data();
  stream_.zero(sum_squares_.span());
  const auto add_squares = [&](Range range, double* total) {
    stream_.run(ops::ReduceSum{ops::Summand::kSquare, slice(sum.values, range), total});
  };
  const auto add_blocks = [&](Range range, double* total) {
    if (!range.empty())
      stream_.run(ops::ReduceSum{
          ops::Summand::kValue, block_squares_[{range.begin / kBlock, range.end / kBlock}], total});
  };
  square_blocks();
  add_blocks(parameters_.compressed(), squares);
  add_blocks(parameters_.min_4bit(), squares + 1);
  add_squares({parameters_.fp32().begin, parameters_.trained().end}, squares + 1);
  for (const Parameter* table : parameters_.tables())
    add_squares(table->used_gradient(), squares + 1);
  norm_ =
      sum.norm = {0, squares, correction_.weight, correction_.noise * merged_.compressed_squares};
  if (reports_norm) {  // Before the update, so that the device has work while the host waits.
    stream_.copy(sum_squares_.span(), host_sum_squares_.span());
    stream_.record(*squares_copied_);
    norm_.squares = host_sum_squares_.span().data();
  }
  return sum;
}

std::optional<double> Reducer::gradient_norm() {
  if (vote_ || !context_.group.is_leader()) return {};
  if (!plan_.exchanges())
    return std::sqrt(merged_.compressed_squares + merged_.other_squares) / step_.loss_scale;
  progress_until(*squares_copied_);
  return std::sqrt(norm_.true_compressed_squares() + norm_.squares[1]) / step_.loss_scale;
}

Index Reducer::bytes_per_step(Codec codec) const {
  Index total = 0;
  for (auto [method, range] : plan_.regions(parameters_, codec)) {
    if (parameters_.partition().scatters && range.begin < parameters_.fp32().begin) {
      method.chunking = Communicator::chunking_for(method, plan_.ranks(), context_.device);
      method.collective = Collective::kReduceScatter;
    }
    total += communicator_.bytes_to_send(method, range.size());
  }
  return total;
}

std::string Reducer::describe() const {
  if (!plan_.exchanges()) return "gradients: one rank, so 0 bytes a step and no codec";
  const auto bytes = [&](Codec codec) {
    return format_bytes(static_cast<double>(bytes_per_step(codec)));
  };
  std::string text = fmt::format("gradients: {}\n  rank 0 sends {} a step",
                                 plan_.describe(communicator_), bytes(plan_.compressed.codec));
  if (plan_.compressed.codec != Codec::kFp32)
    text += fmt::format(", against {} in fp32", bytes(Codec::kFp32));
  if (!parameters_.tables().empty())
    text += fmt::format("\n  and the rows that a step touches, in {}",
                        name_in(kCodecs, plan_.for_tables().codec));
  return text;
}

}  // namespace lockstep
