#include "src/sync/average.h"

namespace lockstep {

Average::Average(const SyncContext& context)
    : context_(context),
      displacement_(context.device, context.parameters.flat_size()),
      sum_(context.device, context.plan.turns() > 1 ? displacement_.size() : 0),
      communicator_(context.plan.connect(context.group, context.device, context.backend)) {
  context.stream.zero(displacement_.span());
}

// Tables travel whole, since a round touches too many of their rows for a list to pay. They take
// 16 bits, since a coarser codec would put noise into the rows that no worker has touched.
std::vector<ExchangePlan::Region> Average::regions(Codec codec) const {
  const Parameters& parameters = context_.parameters;
  std::vector<ExchangePlan::Region> all = context_.plan.regions(parameters, codec);
  ExchangePlan plan = context_.plan;
  plan.compressed.codec = codec;
  all.emplace_back(plan.for_tables(), Range{parameters.fp32().end, parameters.flat_size()});
  return all;
}

Index Average::bytes(Codec codec) const {
  Index total = 0;
  for (const auto& [method, range] : regions(codec))
    total += communicator_.bytes_to_send(method, range.size());
  return total;
}

void Average::start(Displacement displacement, Key key) {
  write_displacement_ = std::move(displacement);
  key_ = key;
  turns_started_ = 0;
  start_turn();
}

void Average::start_turn() {
  const ExchangePlan& plan = context_.plan;
  const int turn = turns_started_++;
  if (under_way_) under_way_->wait();
  if (plan.shard_in(turn, context_.group.rank()) < plan.shards())
    write_displacement_(turn, displacement_.span());
  for (const auto& [method, range] : regions(plan.compressed.codec)) {
    if (range.empty() || !plan.exchanges()) continue;
    under_way_ = communicator_.allreduce({method, displacement_[range], slice(sum(), range), key_,
                                          ceil_div(range.begin, kBlock), turn},
                                         context_.stream);
  }
}

void Average::take_turns() {
  while (under_way_ && under_way_->test() && turns_started_ < context_.plan.turns()) start_turn();
}

Floats Average::finish() {
  while (turns_started_ < context_.plan.turns()) start_turn();
  if (under_way_) under_way_->wait();
  under_way_.reset();
  context_.parameters.clear_padding(context_.stream, sum());
  return sum();
}

}  // namespace lockstep
