#include "src/train/memory.h"

#include "src/infer/evaluation.h"
#include "src/job/shared_errors.h"
#include "src/model/passes/backward_needs.h"
#include "src/sync/partition_plan.h"
#include "src/train/sampler.h"

namespace lockstep {
namespace {

constexpr double kMiB = 1 << 20;
// A CPU's state of more goes straight to the files, since a copy would take a third of all
// its memory.
constexpr double kLargestCpuSnapshot = 1024 * kMiB;

double bytes_in(const StateDict& state) {
  double bytes = 0;
  for (const StateTensor& tensor : state)
    bytes += static_cast<double>(sizeof(float) * tensor.range.size());
  return bytes;
}

std::string describe_activations(const Capacity& capacity, size_t blocks) {
  std::string samples = count_of(capacity.micro_batch.value_or(capacity.samples), "sample");
  if (capacity.recomputed_blocks == 0) return samples;
  return fmt::format("{} with {} of {} recomputed", samples, capacity.recomputed_blocks,
                     count_of(static_cast<Index>(blocks), "block"));
}

Partition partition_for(const Model& model, const Hardware& hardware, const TrainSettings& settings,
                        const ExchangePlan& plan, int rank) {
  if (settings.partition != PartitionChoice::kNode) return {};
  return plan_partition(model, *hardware.device, plan, settings.exchange.local, settings.optimizer,
                        rank);
}

// That of the rank which holds most, in the node with the fewest.
Partition heaviest_partition(const Model& model, const Hardware& hardware,
                             const TrainSettings& settings, const ExchangePlan& plan) {
  const std::vector<int>& node_of = plan.topology.node_of;
  const auto loneliest = std::ranges::min_element(
      node_of, {}, [&](int node) { return std::ranges::count(node_of, node); });
  Partition partition =
      partition_for(model, hardware, settings, plan, static_cast<int>(loneliest - node_of.begin()));
  std::vector<Index> sizes(std::max(1, partition.members()));
  for (const auto& [range, owner] : partition.owners_in({0, model.parameters().flat_size()})) {
    if (owner != Partition::kEveryone) sizes[owner] += range.size();
  }
  partition.member = static_cast<int>(std::ranges::max_element(sizes) - sizes.begin());
  return partition;
}

// Dividing Adam's or Muon's work saves more than the gather costs, if that has a fast way. A small
// model's state stays in the cache, or takes less time than a launch.
bool partition_is_faster(const Hardware& hardware, const TrainSettings& settings,
                         const Parameters& parameters) {
  const bool on_cpu = hardware.device->is_host();
  const bool has_fast_link = on_cpu ? hardware.backend == Backend::kAuto
                                    : hardware.topology.inside == Interconnect::kNvLink;
  return has_fast_link && settings.optimizer.is_adam() &&
         parameters.fp32().begin >= Index{1} << (on_cpu ? 22 : 25);
}

// The footprint of a run with given settings, for any number of recomputed blocks.
class Estimate {
 public:
  Estimate(const Hardware& hardware, const TrainSettings& settings, const Task& task,
           const RunDefinition& defined)
      : hardware_(hardware), recompute_(settings.recompute) {
    const TrainData& data = defined.data;
    const Sampler sampler(*data.train, task, settings, defined.run.plan.shards());
    const Index block = evaluation_block_for(settings, task);
    std::set<PassShape> passes = sampler.passes();
    for (const Dataset* scored : {data.valid.get(), data.test.get()}) {
      if (scored != nullptr) passes.merge(evaluation_passes(task, *scored, block));
    }
    Model model = Task(task).build_model(defined.run.settings.at("model"));
    defined.prepare(model, settings.precision.value_or(defined.precision()));
    blocks = recomputable_blocks(model.graph()).size();
    capacity = {.samples = std::max(sampler.micro_batch(), passes.rbegin()->samples),
                .batch = settings.batch,
                .streams = sampler.streams(),
                .micro_batch = sampler.micro_batch(),
                .recomputed_blocks = recompute_ == Recompute::kNone ? 0 : blocks,
                .partition = heaviest_partition(model, hardware, settings, defined.run.plan)};
    meta_run.emplace(*hardware.device, std::move(model), task, capacity, passes);
    planned_bytes_ = meta_run->model.activation_bytes(*hardware.device, capacity);
    add_sync(settings, defined.run.plan);
  }

  // It leaves out the snapshot.
  Footprint with_recomputed(size_t count) const {
    Capacity changed = capacity;
    changed.recomputed_blocks = count;
    Footprint footprint = meta_run->footprint;
    footprint.activations += static_cast<double>(
        meta_run->model.activation_bytes(*hardware_.device, changed) - planned_bytes_);
    return footprint;
  }

  // A choice that is free leaves a little spare, for what libraries take by themselves.
  Footprint with_spare(Footprint footprint) const {
    footprint.workspace +=
        0.02 * footprint.on_device() + (hardware_.backend == Backend::kNccl ? 1024 * kMiB : 0);
    footprint.staging += 32 * kMiB;
    return footprint;
  }

  size_t fewest_recomputed(const MemoryBudget& budget) const {
    if (recompute_ != Recompute::kAuto) return capacity.recomputed_blocks;
    if (budget.holds(with_spare(with_recomputed(0)))) return 0;
    size_t too_few = 0;
    size_t enough = blocks;
    while (too_few + 1 < enough) {
      const size_t middle = (too_few + enough) / 2;
      (budget.holds(with_spare(with_recomputed(middle))) ? enough : too_few) = middle;
    }
    return enough;
  }

  Capacity capacity;  // With the most recomputed blocks that the settings allow.
  size_t blocks = 0;
  std::optional<MetaRun> meta_run;
  double snapshot = 0;          // On the leader.
  double workers_snapshot = 0;  // On each rank.
  double whole_snapshot = 0;    // What the leader would copy if it wrote alone.

 private:
  void add_sync(const TrainSettings& settings, const ExchangePlan& plan) {
    MetaDevice& meta = meta_run->meta;
    Parameters& parameters = meta_run->model.parameters();
    const Index before = meta.allocated(Memory::kDevice);
    const Optimizer optimizer(optimizer_after(plan.compressed.codec, settings.optimizer),
                              parameters, meta, *meta_run->stream);
    const SyncMemory memory =
        sync_memory(*hardware_.device, plan, settings.exchange.local, parameters,
                    static_cast<double>(meta.allocated(Memory::kDevice) - before),
                    bytes_in(optimizer.state_dict()));
    Footprint& footprint = meta_run->footprint;
    footprint.optimizer = memory.held;
    footprint.exchange = memory.exchange;
    footprint.outer_loop = memory.on_host;
    if (!meta.is_host() && hardware_.backend != Backend::kNccl)
      footprint.staging += footprint.exchange;
    const Index piece = std::min(parameters.count(), io::kArrayPiece);
    footprint.save = static_cast<double>(2 * sizeof(float) * piece);
    StateDict trained = parameters.state_dict();
    std::erase_if(trained, [](const StateTensor& tensor) { return tensor.is_frozen; });
    snapshot = bytes_in(trained) + memory.saved_by_leader;
    workers_snapshot = memory.saved_by_workers;
    whole_snapshot = snapshot + workers_snapshot;
    const Partition& partition = parameters.partition();
    const auto part = static_cast<double>(settings.output.part_bytes());
    if (!partition.is_on() || snapshot <= part) return;
    // Each rank writes its share of whole arrays. The leader's may be the weights.
    const Index largest = std::ranges::max(trained, {}, [](const StateTensor& one) {
                            return one.range.size();
                          }).range.size();
    const double share =
        snapshot / partition.members() + static_cast<double>(sizeof(float) * largest);
    workers_snapshot += share;
    snapshot = bytes_in(trained) <= part ? std::max(0.0, bytes_in(trained) - share) : 0;
  }

  const Hardware& hardware_;
  Recompute recompute_;
  Index planned_bytes_ = 0;  // Of the activations under `capacity`.
};

// Looks for the mildest flags with which a run fits. Each change stays while the next is tried.
class Advisor {
 public:
  Advisor(const Hardware& hardware, TrainSettings settings, const RunDefinition& defined,
          const MemoryBudget& budget)
      : hardware_(hardware),
        settings_(std::move(settings)),
        task_(defined.data.task),
        defined_(defined),
        budget_(budget) {}

  std::string advice(const Estimate& estimate, bool may_partition) && {
    const Index micro_batch = estimate.capacity.samples;
    if (settings_.recompute == Recompute::kNone && estimate.blocks > 0) {
      settings_.recompute = Recompute::kAuto;
      flags_.emplace_back("--recompute auto");
      if (fits()) return sentence();
    }
    if (may_partition && settings_.partition == PartitionChoice::kNone) {
      settings_.partition = PartitionChoice::kNode;
      flags_.emplace_back("--partition auto");
      if (fits()) return sentence();
    }
    if (fits_with_micro_batch_below(micro_batch)) return sentence();
    if (working_type(defined_.precision()) == DType::kFp32 &&
        (hardware_.device->is_host() || hardware_.device->multiplies(DType::kBf16))) {
      settings_.precision = Precision::kBf16;
      flags_.emplace_back("--precision bf16");
      if (fits() || fits_with_micro_batch_below(micro_batch)) return sentence();
    }
    if (micro_batch > 1) flags_.emplace_back("--micro-batch 1");
    settings_.micro_batch = 1;
    if (task_.every_position && fits_with_shorter_context()) return sentence();
    return "A smaller batch would not help. Train fewer weights with --freeze, or use a smaller "
           "--model or more memory.";
  }

 private:
  bool fits() const {
    const Estimate estimate(hardware_, settings_, task_, defined_);
    return budget_.holds(estimate.with_spare(estimate.meta_run->footprint));
  }

  // The state does not shrink with `value`, so the smallest is tried first.
  template <class Set>
  bool fits_when_halved(const char* flag, Index value, Index least, const Set& set) {
    if (value <= least) return false;
    set(least);
    if (!fits()) return false;
    do {
      value = std::max(least, ceil_div(value, 2));
      set(value);
    } while (value > least && !fits());
    flags_.push_back(fmt::format("{} {}", flag, value));
    return true;
  }

  bool fits_with_micro_batch_below(Index samples) {
    const Index given = settings_.micro_batch;
    if (fits_when_halved("--micro-batch", samples, 1,
                         [&](Index value) { settings_.micro_batch = value; }))
      return true;
    settings_.micro_batch = given;
    return false;
  }

  bool fits_with_shorter_context() {
    constexpr Index kShortest = 64;
    try {
      return fits_when_halved("--context", task_.input.front(), kShortest,
                              [&](Index value) { task_.set_context(value); });
    } catch (const Error&) {
      return false;  // The model's text may fix the context, as a reshape does.
    }
  }

  std::string sentence() const { return fmt::format("It would fit with {}.", join(flags_, " ")); }

  const Hardware& hardware_;
  TrainSettings settings_;
  Task task_;
  const RunDefinition& defined_;
  const MemoryBudget& budget_;
  std::vector<std::string> flags_;
};

bool can_partition(const Job& job, const Hardware& hardware, const RunDefinition& defined) {
  const TrainSettings& settings = defined.settings;
  const std::vector<std::string> models = job.all_gather(hardware.device->model());
  // Each node would round Muon's products in its own way, and the replicas would drift apart.
  const bool rounds_alike =
      !settings.optimizer.is_muon() || std::ranges::count(models, models[0]) == job.size();
  if (!rounds_alike && settings.partition == PartitionChoice::kNode)
    throw SharedError(
        ExitStatus::kBadInput,
        "--partition node with --optimizer muon needs the same model of processor on all ranks.");
  // A plan grows with the model, and none helps where a rank has not a byte for each weight.
  const bool may_fit = static_cast<double>(defined.model.parameters().count()) <=
                       MemoryBudget(job, *hardware.device).device_supply({});
  return rounds_alike && may_fit &&
         plan_partition(defined.model, *hardware.device, defined.run.plan, settings.exchange.local,
                        settings.optimizer, 0)
             .is_on();
}

}  // namespace

std::string RunMemory::describe() const {
  return budget.describe(footprint, describe_activations(capacity, blocks));
}

RunMemory plan_memory(const Job& job, const Hardware& hardware, const RunDefinition& defined) {
  TrainSettings settings = defined.settings;
  const ExchangePlan& plan = defined.run.plan;
  const bool may_partition = can_partition(job, hardware, defined);
  std::string why = settings.partition == PartitionChoice::kNode ? "as asked" : "";
  if (settings.partition == PartitionChoice::kAuto &&
      partition_is_faster(hardware, settings, defined.model.parameters()))
    why = "since that is faster";
  std::optional<Estimate> estimate;
  const auto make_estimate = [&] {
    if (!may_partition) why.clear();
    settings.partition = why.empty() ? PartitionChoice::kNone : PartitionChoice::kNode;
    run_and_share_errors(job,
                         [&] { estimate.emplace(hardware, settings, defined.data.task, defined); });
  };
  make_estimate();
  RunMemory memory{.budget = {job, *hardware.device}};
  bool fits = memory.budget.holds(estimate->with_spare(estimate->meta_run->footprint));
  job.broadcast(fits);
  if (!fits && why.empty() && may_partition &&
      defined.settings.partition == PartitionChoice::kAuto) {
    why = "to fit";
    make_estimate();
  }
  memory.capacity = estimate->capacity;
  memory.capacity.partition = partition_for(defined.model, hardware, settings, plan, job.rank());
  memory.why_partition = why;
  memory.blocks = estimate->blocks;
  memory.library_ops = estimate->meta_run->meta.library_ops();
  run_on_leader(job, [&] {
    const MemoryBudget& budget = memory.budget;
    memory.capacity.recomputed_blocks = estimate->fewest_recomputed(budget);
    memory.footprint = estimate->with_recomputed(memory.capacity.recomputed_blocks);
    Footprint with_snapshot = memory.footprint;
    with_snapshot.save += estimate->snapshot;
    with_snapshot.staging += estimate->workers_snapshot;
    memory.takes_snapshot =
        (!hardware.device->is_host() || estimate->whole_snapshot <= kLargestCpuSnapshot) &&
        budget.host_holds(estimate->with_spare(with_snapshot));
    if (memory.takes_snapshot) memory.footprint = with_snapshot;
    if (budget.holds(memory.footprint)) return;
    memory.refusal =
        budget.shortfall(memory.footprint, describe_activations(memory.capacity, memory.blocks)) +
        " " + Advisor(hardware, settings, defined, budget).advice(*estimate, may_partition);
  });
  job.broadcast(memory.capacity.recomputed_blocks);
  job.broadcast(memory.takes_snapshot);
  job.broadcast(memory.refusal);
  return memory;
}

}  // namespace lockstep
