#include "ops/base/trace.h"
#include "src/sync/gradient_sync.h"

namespace lockstep {
namespace {

// The shards do the clipping and keep the momentum, so the shared update only follows their vote.
OptimizerSettings update_by_vote(OptimizerSettings asked) {
  if (!asked.steps_by_sign()) {
    refuse("--codec vote needs --optimizer signum or lion: a vote gives signs, and {} needs sizes.",
           name_in(kOptimizers, asked.rule));
  }
  asked.clip_norm = asked.clip_value = 0;
  asked.only_tables_have_state = true;
  return asked;
}

// Each shard keeps its own momentum and sends the signs of where that points. The weights move by
// the majority. Tables are summed as usual.
class VoteSync : public GradientSync {
 public:
  explicit VoteSync(const SyncContext& context)
      : GradientSync(context, update_by_vote(context.optimizer)),
        length_(context.parameters.trained().end),
        ballot_{.beta1 = context.optimizer.first_decay(),
                .beta2 = context.optimizer.second_decay(),
                .clip_value = static_cast<float>(context.optimizer.clip_value),
                .clip = {.limit = static_cast<float>(context.optimizer.clip_norm)}} {
    while (context.plan.shard_in(static_cast<int>(voters_.size()), context.group.rank()) <
           context.plan.shards()) {
      voters_.push_back({{context.device, length_}, {context.device, length_}});
      context.stream.zero(voters_.back().momentum.span());
    }
    reducer_.before_send = [this](Range bucket) { cast(bucket); };
  }

  LossTotals* begin_shard(int turn, Index samples) override {
    if (turn < std::ssize(voters_)) voters_[turn].has_voted = samples > 0;
    voting_ = samples > 0 ? &voters_[turn] : nullptr;  // An empty shard abstains.
    // A shard votes on the mean over its own samples, and its gradient was divided by the batch's.
    if (samples > 0)
      ballot_.gradient_scale =
          static_cast<float>(step_.samples) / static_cast<float>(samples) / step_.loss_scale;
    ballot_.clip.squares = &records_.span()[turn].squares.compressed;
    return GradientSync::begin_shard(turn, samples);
  }

  // Clipping by norm needs the shard's whole gradient, so nothing can leave early.
  void on_gradient(const Parameter& ready) override {
    if (ballot_.clip.limit == 0 || ready.role == Parameter::Role::kTable)
      GradientSync::on_gradient(ready);
  }

  void finish_step(double rate, Index updates) override {
    apply(reducer_.sum(), rate, updates);
    for (Voter& voter : voters_) {
      if (voter.has_voted) std::swap(voter.momentum, voter.next);
    }
  }

  StateDict state_dict() const override {
    const int ranks = context_.group.size();
    StateDict state;
    for (int shard = 0; shard < context_.plan.shards(); ++shard) {
      const bool is_mine = shard % ranks == context_.group.rank();
      const size_t first = state.size();
      context_.parameters.add_to(state, fmt::format("shards/{}/momentum", shard),
                                 is_mine ? voters_[shard / ranks].momentum.span() : Floats(),
                                 length_);
      for (StateTensor& tensor : std::span(state).subspan(first)) {
        tensor.shard = shard;
        tensor.if_absent = StateTensor::IfAbsent::kMeanOfShards;
      }
    }
    std::ranges::move(GradientSync::state_dict(), std::back_inserter(state));
    return state;
  }

 private:
  struct Voter {
    Buffer<float> momentum;
    Buffer<float> next;  // Kept apart, since the step may yet be skipped.
    bool has_voted = false;
  };

  // Replaces a bucket of the gradient by the direction of the shard's momentum.
  void cast(Range bucket) {
    bucket.end = std::min(bucket.end, length_);
    if (voting_ == nullptr || bucket.empty()) return;
    const TraceSpan span(context_.stream, Activity::kCompute, "ballot");
    ballot_.gradient = slice(context_.parameters.gradient(), bucket);
    ballot_.momentum = voting_->momentum[bucket];
    ballot_.next_momentum = voting_->next[bucket];
    context_.stream.run(ballot_);
  }

  Index length_;
  ops::MomentumDirection ballot_;
  std::vector<Voter> voters_;  // This rank's shards, by turn.
  Voter* voting_ = nullptr;
};

}  // namespace

const SyncKind kVoteSync{
    [](const ExchangeSettings& settings) { return settings.codec == Codec::kVote; },
    [](const ExchangeSettings& /*settings*/, OptimizerSettings asked) {
      return update_by_vote(asked);
    },
    [](const ExchangePlan& plan, const StateSizes& sizes) {
      SyncMemory memory = kSumSync.memory(plan, sizes);
      memory.held += 2 * plan.turns() * sizes.weights;
      memory.saved_from_shards = plan.shards() * sizes.weights;
      return memory;
    },
    [](const SyncContext& context) -> std::unique_ptr<Sync> {
      return std::make_unique<VoteSync>(context);
    }};

}  // namespace lockstep
