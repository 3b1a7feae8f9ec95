#include "src/sync/sync.h"

#include <cmath>

#include "ops/base/trace.h"
#include "src/sync/touched_rows.h"

namespace lockstep {

const SyncKind& choose_sync(const ExchangeSettings& settings) {
  constexpr std::array kSyncs{&kVoteSync, &kSumSync};  // The last takes whatever is left.
  return **std::ranges::find_if(kSyncs,
                                [&](const SyncKind* kind) { return kind->is_chosen(settings); });
}

Sync::Sync(const SyncContext& context, const OptimizerSettings& of_update)
    : context_(context),
      optimizer_(of_update, context.parameters, context.device, context.stream),
      reducer_(context.group, context.backend, context.plan, context.parameters, context.device,
               context.stream),
      records_(context.device, context.plan.turns()),
      my_records_(context.device, records_.size()),
      records_copied_(context.device.make_event()),
      all_records_(records_.size() * context.plan.ranks()) {}

void Sync::begin_step(const Step& step) {
  step_ = step;
  context_.stream.zero(records_.span());
  if (context_.parameters.tables().empty()) return;
  const TraceSpan span(context_.stream.trace, Activity::kData, "row ids");
  id_bytes_sent_ += unite_rows(context_.group, context_.parameters.tables());
}

LossTotals* Sync::begin_shard(int turn, Index /*samples*/) {
  reducer_.finish_turn();
  turn_ = turn;
  Record* record = &records_.span()[turn];
  reducer_.begin_turn(turn, step_.key, &record->squares);
  return &record->totals;
}

void Sync::end_shard() {
  reducer_.add_rest();
  if (turn_ + 1 < records_.size()) return;
  context_.stream.copy(records_.span(), my_records_.span());
  context_.stream.record(*records_copied_);
}

void Sync::wait_for_device() {
  const TraceSpan span(context_.stream, Activity::kWaiting, "device wait");
  reducer_.progress_until(*records_copied_);
}

// The records travel beside the last buckets, so they cost no round trip of their own.
Agreement Sync::agree(unsigned requests) {
  my_records_.span().front().requests = requests;
  context_.group.start_gather(std::as_bytes(my_records_.span()),
                              std::as_writable_bytes(std::span(all_records_)));
  reducer_.finish_turn();
  const TraceSpan span(context_.stream, Activity::kWaiting, "record wait");
  context_.group.finish_gather();

  const ExchangePlan& plan = context_.plan;
  Agreement agreement;
  coded_squares_ = 0;
  for (int shard = 0; shard < plan.shards(); ++shard) {
    const Record& record = all_records_[shard % plan.ranks() * plan.turns() + shard / plan.ranks()];
    agreement.totals += record.totals;
    agreement.requests |= record.requests;
    coded_squares_ += record.squares.coded;
    const bool finite = std::isfinite(record.totals.loss) &&
                        record.squares.coded + record.squares.exact < kLargestSquares;
    if (!finite && agreement.bad_shard < 0) agreement.bad_shard = shard;
  }
  return agreement;
}

void Sync::apply(SummedGradient gradient, double rate, Index updates) {
  gradient.scale = 1 / step_.loss_scale;
  optimizer_.step(gradient, rate, updates);
  context_.parameters.track_statistics(context_.stream, gradient.values, step_.samples);
}

}  // namespace lockstep
