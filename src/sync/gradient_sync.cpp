#include "src/sync/gradient_sync.h"

#include <cmath>

#include <cstring>
#include "ops/base/trace.h"

namespace lockstep {

GradientSync::GradientSync(const SyncContext& context, const OptimizerSettings& of_update)
    : context_(context),
      optimizer_(of_update, context.parameters, context.device, context.stream, context.group,
                 context.backend),
      reducer_(context.group, context.backend, context.plan, context.parameters, context.device,
               context.stream, context.other_progress),
      records_(context.device, context.plan.turns()),
      touched_rows_(context.group, context.parameters.tables()),
      my_records_(context.device, records_.size()),
      records_copied_(context.device.make_event()),
      shards_(context.plan.shards()) {
  std::iota(shards_.begin(), shards_.end(), 0);
}

void GradientSync::begin_step(const Step& step) {
  step_ = step;
  context_.stream.zero(records_.span());
}

LossTotals* GradientSync::begin_shard(int turn, Index /*samples*/) {
  reducer_.finish_turn();
  turn_ = turn;
  Record* record = &records_.span()[turn];
  reducer_.begin_turn(turn, step_.key, &record->squares);
  return &record->totals;
}

void GradientSync::end_shard() {
  reducer_.add_rest();
  if (turn_ + 1 < records_.size()) return;
  context_.stream.copy(records_.span(), my_records_.span());
  context_.stream.record(*records_copied_);
}

void GradientSync::wait_for_device() {
  const TraceSpan span(context_.stream, Activity::kWaiting, "device wait");
  reducer_.progress_until(*records_copied_);
}

// The records travel beside the last buckets, so they cost no round trip of their own.
Agreement GradientSync::agree(unsigned requests) {
  my_records_.span().front().requests = requests;
  const size_t length = my_records_.span().size_bytes();
  my_message_.assign(reinterpret_cast<const char*>(my_records_.span().data()), length);
  my_message_ += touched_rows_.message_ahead();
  all_messages_.resize(my_message_.size() * group().size());
  context_.group.start_all_gather(std::as_bytes(std::span(my_message_)),
                                  std::as_writable_bytes(std::span(all_messages_)));
  reducer_.finish_turn();
  const TraceSpan span(context_.stream, Activity::kWaiting, "record wait");
  context_.group.finish_all_gather();
  const auto message_of = [&](int rank) {
    return std::string_view(all_messages_).substr(rank * my_message_.size(), my_message_.size());
  };
  for (int rank = 0; rank < group().size(); ++rank)
    touched_rows_.receive_ahead(message_of(rank).substr(length));

  const ExchangePlan& plan = context_.plan;
  Agreement agreement;
  squares_ = {};
  for (int shard = 0; shard < plan.shards(); ++shard) {
    Record record;
    std::memcpy(&record, &message_of(shard % plan.ranks())[shard / plan.ranks() * sizeof(Record)],
                sizeof(Record));
    agreement.totals += record.totals;
    agreement.requests |= record.requests;
    squares_.compressed += record.squares.compressed;
    squares_.fp32 += record.squares.fp32;
    const bool finite = std::isfinite(record.totals.loss) &&
                        record.squares.compressed + record.squares.fp32 < kLargestSquares;
    if (!finite && agreement.bad_shard < 0) agreement.bad_shard = shard;
  }
  return agreement;
}

void GradientSync::apply(SummedGradient gradient, double rate, Index updates) {
  gradient.scale = 1 / step_.loss_scale;
  optimizer_.step(gradient, rate, updates);
  context_.parameters.track_statistics(context_.stream, gradient.values, step_.samples);
}

std::string GradientSync::describe() const {
  const ExchangePlan& plan = context_.plan;
  if (!plan.exchanges()) return "gradients: one rank, so 0 bytes a step and no codec";
  std::string text =
      fmt::format("gradients: {}\n  rank 0 sends {} a step",
                  plan.describe(count_of(plan.shards(), "shard"), reducer_.communicator()),
                  format_bytes(bytes_per_step()));
  if (plan.compressed.codec != Codec::kFp32)
    text += fmt::format(", against {} in fp32", format_bytes(plain_bytes_per_step()));
  if (!context_.parameters.tables().empty())
    text += fmt::format("\n  and the rows that a step touches, in {}",
                        name_in(kCodecs, plan.for_tables().codec));
  return text;
}

}  // namespace lockstep
