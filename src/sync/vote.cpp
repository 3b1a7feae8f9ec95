#include "src/sync/vote.h"

#include "ops/base/trace.h"

namespace lockstep {

Vote::Vote(const SyncContext& context, const OptimizerSettings& optimizer)
    : context_(context),
      length_(context.parameters.trained().end),
      direction_{.beta1 = optimizer.first_decay(),
                 .beta2 = optimizer.second_decay(),
                 .clip_value = static_cast<float>(optimizer.clip_value),
                 .clip = {.limit = static_cast<float>(optimizer.clip_norm)}} {
  const ProcessGroup& group = context.group;
  for (int shard = group.rank(); shard < context.plan.shards(); shard += group.size()) {
    shards_.push_back({{context.device, length_}, {context.device, length_}});
    context.stream.zero(shards_.back().momentum.span());
  }
}

void Vote::begin_shard(int turn, Index samples, Index batch, float loss_scale, double* squares) {
  if (turn < std::ssize(shards_)) shards_[turn].has_voted = samples > 0;
  voting_ = samples > 0 ? &shards_[turn] : nullptr;
  // A shard votes on the mean over its own samples, and its gradient was divided by the batch's.
  if (samples > 0)
    direction_.gradient_scale =
        static_cast<float>(batch) / static_cast<float>(samples) / loss_scale;
  direction_.clip.squares = squares;
}

void Vote::replace_gradient(Range bucket) {
  bucket.end = std::min(bucket.end, length_);
  if (voting_ == nullptr || bucket.empty()) return;
  const TraceSpan span(context_.stream, Activity::kCompute, "momentum direction");
  direction_.gradient = slice(context_.parameters.gradient(), bucket);
  direction_.momentum = voting_->momentum[bucket];
  direction_.next_momentum = voting_->next[bucket];
  context_.stream.run(direction_);
}

void Vote::keep_momenta() {
  for (Shard& shard : shards_) {
    if (shard.has_voted) std::swap(shard.momentum, shard.next);
  }
}

StateDict Vote::state_dict() const {
  const int ranks = context_.group.size();
  StateDict state;
  for (int shard = 0; shard < context_.plan.shards(); ++shard) {
    const bool is_mine = shard % ranks == context_.group.rank();
    const size_t first = state.size();
    context_.parameters.add_to(state, fmt::format("shards/{}/momentum", shard),
                               is_mine ? shards_[shard / ranks].momentum.span() : Floats(),
                               length_);
    for (StateTensor& tensor : std::span(state).subspan(first)) {
      tensor.shard = shard;
      tensor.if_absent = StateTensor::IfAbsent::kMeanOfShards;
    }
  }
  return state;
}

}  // namespace lockstep
