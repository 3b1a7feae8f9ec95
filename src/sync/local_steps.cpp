// Each worker takes steps by itself. Now and then they average how far they have moved, and an
// outer Nesterov step moves the shared weights (DiLoCo, arXiv 2311.08105).

#include <deque>

#include "ops/base/trace.h"
#include "src/job/shared_errors.h"
#include "src/sync/average.h"
#include "src/sync/gradient_sync.h"
#include "src/sync/round_reports.h"

namespace lockstep {
namespace {

class LocalSync : public Sync {
 public:
  explicit LocalSync(const SyncContext& context)
      : context_(context),
        by_node_(context.plan.compressed.algorithm == Algorithm::kHierarchical),
        average_(context),
        reports_(context.group),
        shared_(zeros()),
        momentum_(zeros()),
        squares_(context.device, 1) {
    const ProcessGroup& group = context.group;
    if (by_node_) {
      const std::vector<int>& node_of = group.topology().node_of;
      std::vector<int> shards;
      for (int rank = 0; rank < group.size(); ++rank) {
        if (node_of[rank] == node_of[group.rank()]) shards.push_back(rank);
      }
      add_worker(node_of[group.rank()], group.split(node_of[group.rank()]), shards);
    }
    for (int shard = group.rank(); !by_node_ && shard < context.plan.shards();
         shard += group.size())
      add_worker(shard, ProcessGroup(group.timeout()), {shard});
  }

  int workers() const override {
    return by_node_ ? context_.group.topology().nodes() : context_.plan.shards();
  }
  int workers_here() const override { return static_cast<int>(workers_.size()); }

  Worker enter_worker(int index, StepCounters& /*of_run*/) override {
    give_all_weights();
    Own& own = workers_[index];
    bring_in(&own);
    return {*own.sync, own.position, own.shards};
  }

  void leave_worker(int index, StepResult result) override {
    reports_.add(result);
    if (index > 0) return;
    result_ = {result.totals, result.predictions, result.is_skipped};
    result_.gradient_norm = result.gradient_norm;
  }

  StepResult end_step(Index step, bool is_last, StepCounters& of_run) override {
    const TraceSpan span(context_.stream, Activity::kCompute, "outer step");
    const LocalStepSettings& settings = context_.local;
    average_.take_turns();
    const bool sends = step % settings.every == 0 || is_last;
    take_in(sends ? kAtOnce : step, of_run);
    if (!sends) return result_;
    send(step, step + settings.delay);
    take_in(is_last ? kAtOnce : step, of_run);
    return result_;
  }

  void settle() override {
    finish_average();
    bring_in(nullptr);
  }

  StateDict state_dict() const override {
    StateDict state;
    context_.parameters.add_to(state, "outer/momentum", momentum_.span(), momentum_.size());
    return state;
  }

  std::vector<WorkerState> own_states() override {
    std::vector<WorkerState> states;
    for (Own& own : workers_) {
      StateDict tensors = own.sync->state_dict();
      context_.parameters.add_to(tensors, "model", home_of(&own), shared_.size());
      context_.parameters.add_to(tensors, "sent", own.sent.span(), shared_.size());
      states.push_back({own.number, own.sync->group(), std::move(tensors), own.position});
    }
    return states;
  }

  Index max_request_delay() const override { return context_.local.every + context_.local.delay; }
  Index bytes_sent() const override {
    return averages_ * average_.bytes(context_.plan.compressed.codec) +
           workers_.front().sync->bytes_sent();
  }
  double bytes_per_step() const override {
    return static_cast<double>(average_.bytes(context_.plan.compressed.codec)) /
               static_cast<double>(context_.local.every) +
           workers_.front().sync->bytes_per_step();
  }
  double plain_bytes_per_step() const override {
    return static_cast<double>(average_.bytes(Codec::kFp32));
  }

  std::string describe() const override {
    const ExchangePlan& plan = context_.plan;
    const std::string head =
        fmt::format("local steps: an average every {} steps, taken in {} later",
                    context_.local.every, context_.local.delay);
    if (workers() == 1) return head + "\n  there is only one worker, so this saves nothing";
    return fmt::format(
        "{}; {}\n  rank 0 sends {} a step in the mean{}, against {} for every step in fp32", head,
        plan.describe(count_of(workers(), "worker"), average_.communicator()),
        format_bytes(bytes_per_step()), by_node_ ? ", with what stays in its node" : "",
        format_bytes(plain_bytes_per_step()));
  }

 private:
  static constexpr Index kAtOnce = std::numeric_limits<Index>::max();

  struct Own {
    int number;
    std::vector<int> shards;
    std::unique_ptr<GradientSync> sync;
    Buffer<float> weights;  // While they are not in the model.
    Buffer<float> sent;     // Its weights as they went into the last average.
    WorkerState::Position position;
  };

  Buffer<float> zeros() const {
    Buffer<float> buffer(context_.device, context_.parameters.flat_size());
    context_.stream.zero(buffer.span());
    return buffer;
  }

  void add_worker(int number, ProcessGroup group, std::vector<int> shards) {
    const Method fp32{Algorithm::kDirect, Codec::kFp32};
    SyncContext inner = context_;
    inner.plan = {group.topology(), fp32, fp32};
    inner.group = std::move(group);
    inner.other_progress = [this] { return average_.progress(); };
    context_.stream.zero(average_.scratch());
    workers_.push_back({number, std::move(shards), make_sum_sync(inner),
                        context_.plan.turns() > 1 ? zeros() : Buffer<float>(), zeros()});
  }

  // Null stands for the shared weights. A lone worker leaves the model only while no average is
  // under way, so it can borrow that one's memory.
  Floats home_of(const Own* own) const {
    return own == nullptr            ? shared_.span()
           : own->weights.size() > 0 ? own->weights.span()
                                     : average_.scratch();
  }
  Floats weights_of(const Own* own) const {
    return own == in_model_ ? context_.parameters.values().first(shared_.size()) : home_of(own);
  }

  void bring_in(const Own* own) {
    if (own == in_model_) return;
    const Floats model = weights_of(in_model_);
    context_.stream.copy(model, home_of(in_model_));
    context_.stream.copy(home_of(own), model);
    context_.parameters.refresh_working_copy(context_.stream);
    in_model_ = own;
  }

  void give_all_weights() {
    for (Own& own : workers_) {
      if (!std::exchange(own.position.has_weights, true))
        context_.stream.copy(weights_of(nullptr), home_of(&own));
    }
  }

  void send(Index step, Index merges_at) {
    Stream& stream = context_.stream;
    stream.zero(squares_.span());
    std::vector<ConstFloats> weights;
    Index skipped = 0;
    for (Own& own : workers_) {
      stream.copy(weights_of(&own), own.sent.span());
      stream.run(ops::ReduceSum{ops::Summand::kSquare, own.sent.span(), squares_.span().data()});
      weights.emplace_back(own.sent.span());
      own.position.merges_at = merges_at;
      if (own.sync->group().is_leader()) skipped += own.position.skipped;
    }
    reports_.send(skipped, read_back(stream, squares_.span()).front() < kLargestSquares);
    average_.start(std::move(weights), shared_.span(), context_.key.with(step));
    sent_at_ = step;
    delivers_at_ = merges_at;
    ++averages_;
  }

  // The result is the same whenever this is done, so a save or a validation may do it early.
  void finish_average() {
    const Index step = std::exchange(sent_at_, 0);
    if (step == 0) return;
    const ConstFloats sum = average_.finish();
    if (const std::optional<int> rank = reports_.receive())
      throw SharedError(ExitStatus::kFailed,
                        fmt::format("training diverged: by step {}, the weights on rank {} are not "
                                    "finite. Lower --lr, or use --clip-norm or --warmup.",
                                    step, *rank));
    const Parameters& parameters = context_.parameters;
    const auto rate = static_cast<float>(context_.local.outer_rate.value_or(0));
    const auto momentum = static_cast<float>(context_.local.outer_momentum.value_or(0));
    outer_step(sum, parameters.trained(), rate, momentum);
    outer_step(sum, {parameters.trained().end, parameters.fp32().end}, 1,
               0);  // Batchnorm's statistics.
    outer_step(sum, {parameters.fp32().end, parameters.flat_size()}, rate, momentum);
  }

  // A node counts as often as it has ranks, as its share of the batch does.
  void outer_step(ConstFloats sum, Range range, float rate, float decay) const {
    if (range.empty()) return;
    const float share = 1 / static_cast<float>(context_.plan.shards());
    const Floats momentum = momentum_[range];
    const Floats shared = shared_[range];
    context_.stream.run(ops::Axpby{momentum, share, slice(sum, range), decay, momentum});
    context_.stream.run(ops::Axpby{shared, rate * share, slice(sum, range), 1, shared});
    context_.stream.run(ops::Axpby{shared, rate * decay, momentum, 1, shared});
  }

  // Each worker goes on from the shared weights, plus how far it has moved since it sent its own.
  void take_in(Index step, StepCounters& of_run) {
    if (delivers_at_ > 0 && delivers_at_ <= step) {
      finish_average();
      reports_.deliver(result_, of_run);
      delivers_at_ = 0;
    }
    for (Own& own : workers_) {
      if (own.position.merges_at == 0 || own.position.merges_at > step) continue;
      const Floats weights = weights_of(&own);
      context_.stream.run(ops::Axpby{weights, 1, weights, -1, own.sent.span()});
      context_.stream.run(ops::Axpby{weights, 1, weights, 1, shared_.span()});
      if (&own == in_model_) context_.parameters.refresh_working_copy(context_.stream);
      own.position.merges_at = 0;
    }
  }

  SyncContext context_;
  bool by_node_;
  Average average_;
  RoundReports reports_;
  Buffer<float> shared_;
  Buffer<float> momentum_;
  Buffer<double> squares_;
  std::deque<Own> workers_;
  const Own* in_model_ = nullptr;
  StepResult result_;
  Index sent_at_ = 0;  // The step of the average that is under way, or 0.
  Index delivers_at_ = 0;
  Index averages_ = 0;
};

}  // namespace

const SyncKind kLocalSync{
    [](const ExchangeSettings& settings) { return settings.local.every > 1; },
    [](const ExchangeSettings& settings, OptimizerSettings asked) {
      if (settings.codec == Codec::kVote)
        refuse(
            "--sync-every cannot be used with --codec vote: an average needs "
            "sizes, and a vote gives signs. Use 1bit or 2bit.");
      return asked;
    },
    [](const ExchangePlan& plan, const StateSizes& sizes) {
      // The shared weights, their momentum, the average and perhaps its sum, and each
      // worker's weights as it sent them and, if it has company, as they are.
      const int copies = plan.turns() > 1 ? 4 + 2 * plan.turns() : 4;
      return SyncMemory{copies * sizes.weights + plan.turns() * sizes.optimizer, sizes.weights};
    },
    [](const SyncContext& context) -> std::unique_ptr<Sync> {
      return std::make_unique<LocalSync>(context);
    }};

}  // namespace lockstep
