#include "src/sync/gather.h"

#include "ops/base/trace.h"

namespace lockstep {

WeightGather::WeightGather(const SyncContext& context, bool overlaps)
    : parameters_(context.parameters),
      stream_(context.stream),
      overlaps_(overlaps),
      node_(context.group.split(context.group.topology().node_of[context.group.rank()]),
            context.device, context.backend) {
  // The flat layout has the last layer first, and the embeddings last.
  const std::vector<Partition::Span>& all = parameters_.partition().spans;
  std::copy_if(all.rbegin(), all.rend(), std::back_inserter(spans_),
               [](const Partition::Span& span) { return span.owner != Partition::kEveryone; });
  for (const Parameter* parameter : parameters_.all()) {
    const auto is_needed = [&](const Partition::Span& span) {
      return span.range.end > parameter->range.begin;
    };
    if (parameter->range.begin < parameters_.fp32().begin)
      spans_needed_[parameter] = std::ranges::partition_point(spans_, is_needed) - spans_.begin();
  }
  parameters_.wait_for_weights = [this](const Parameter* parameter) {
    if (parameter == nullptr) return finish();
    if (const auto found = spans_needed_.find(parameter); found != spans_needed_.end())
      wait_for(found->second);
  };
}

Tensor WeightGather::gathered() const {
  return parameters_.partition().divides_master ? parameters_.working()
                                                : Tensor(parameters_.values());
}

void WeightGather::start() {
  const TraceSpan whole(stream_, Activity::kWaiting, "weight gather");
  const Partition& partition = parameters_.partition();
  for (const auto& [range, owner] : spans_) {
    const Tensor values = gathered().column_range(range);
    under_way_.push_back(owner == Partition::kEvenly
                             ? node_.all_gather(values, {range.size(), partition.unit}, stream_)
                             : node_.broadcast(values, owner, stream_));
  }
  if (overlaps_) return;
  finish();
  if (!partition.divides_master) parameters_.refresh_working_copy(stream_);
}

void WeightGather::wait_for(Index spans) {
  if (under_way_.empty() || spans <= arrived_) return;
  under_way_[spans - 1].wait();
  arrived_ = spans % std::ssize(spans_);
  if (arrived_ == 0) under_way_.clear();
}

std::string WeightGather::describe() const {
  Index values = 0;
  for (const Partition::Span& span : spans_) values += span.range.size();
  return fmt::format("the {} of a node gather {} of weights a step over {}",
                     count_of(node_.group().size(), "rank"),
                     format_bytes(static_cast<double>(values * element_bytes(gathered().type))),
                     node_.transport());
}

}  // namespace lockstep
