#include "src/sync/average.h"

namespace lockstep {

Average::Average(const SyncContext& context)
    : plan_(context.plan),
      parameters_(context.parameters),
      stream_(context.stream),
      moved_(context.device, parameters_.flat_size()),
      sum_(context.device, plan_.turns() > 1 ? moved_.size() : 0),
      communicator_(plan_.connect(context.group, context.device, context.backend)) {}

// Tables travel whole, since a round touches too many of their rows for a list to pay.
std::array<Average::Region, 4> Average::regions(Codec codec) const {
  ExchangePlan plan = plan_;
  plan.compressed.codec = codec;
  return {{{plan.compressed, parameters_.compressed()},
           {plan.for_min_4bit(), parameters_.min_4bit()},
           {plan.fp32, parameters_.fp32()},
           {plan.for_min_4bit(), {parameters_.fp32().end, parameters_.flat_size()}}}};
}

Index Average::bytes(Codec codec) const {
  Index total = 0;
  for (const auto& [method, range] : regions(codec))
    total += communicator_.bytes_to_send(method, range.size());
  return total;
}

void Average::start(std::vector<ConstFloats> weights, ConstFloats shared, Key key) {
  weights_ = std::move(weights);
  shared_ = shared;
  key_ = key;
  turns_started_ = 0;
  start_turn();
}

void Average::start_turn() {
  const int turn = turns_started_++;
  if (under_way_) under_way_->wait();
  if (turn < std::ssize(weights_))
    stream_.run(ops::Axpby{moved_.span(), 1, weights_[turn], -1, shared_});
  for (const auto& [method, range] : regions(plan_.compressed.codec)) {
    if (range.empty() || !plan_.exchanges()) continue;
    under_way_ = communicator_.allreduce(
        {method, moved_[range], slice(sum(), range), key_, ceil_div(range.begin, kBlock), turn},
        stream_);
  }
}

void Average::take_turns() {
  while (under_way_ && under_way_->test() && turns_started_ < plan_.turns()) start_turn();
}

ConstFloats Average::finish() {
  while (turns_started_ < plan_.turns()) start_turn();
  if (under_way_) under_way_->wait();
  under_way_.reset();
  parameters_.clear_padding(stream_, sum());
  return sum();
}

}  // namespace lockstep
