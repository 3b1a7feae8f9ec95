#include "src/sync/worker.h"

namespace lockstep {

bool workers_are_nodes(const ExchangePlan& plan) {
  return plan.compressed.algorithm == Algorithm::kHierarchical;
}

ExchangePlan plan_within_worker(const Topology& topology) {
  const Method fp32{Algorithm::kDirect, Codec::kFp32};
  return {topology, fp32, fp32};
}

std::vector<WorkerRanks> workers_of_rank(const ProcessGroup& job, const ExchangePlan& plan,
                                         const LocalStepSettings& local) {
  std::vector<int> shards(plan.shards());
  std::iota(shards.begin(), shards.end(), 0);
  if (!local.divides_job()) return {{0, job, plan, shards}};
  const auto worker = [](int number, const ProcessGroup& group, std::vector<int> own) {
    return WorkerRanks{number, group, plan_within_worker(group.topology()), std::move(own)};
  };
  if (workers_are_nodes(plan)) {
    const std::vector<int>& node_of = job.topology().node_of;
    const int node = node_of[job.rank()];
    std::erase_if(shards, [&](int rank) { return node_of[rank] != node; });
    return {worker(node, job.split(node), shards)};
  }
  std::vector<WorkerRanks> workers;
  for (int shard = job.rank(); shard < plan.shards(); shard += job.size())
    workers.push_back(worker(shard, ProcessGroup(job.timeout()), {shard}));
  return workers;
}

int count_workers(const ExchangePlan& plan, const LocalStepSettings& local) {
  return !local.divides_job() ? 1 : workers_are_nodes(plan) ? plan.topology.nodes() : plan.shards();
}

// Under a vote the shards clip and keep the momentum, so the optimizer only follows the majority.
OptimizerSettings optimizer_after(Codec codec, OptimizerSettings asked) {
  if (codec != Codec::kVote) return asked;
  if (!asked.steps_by_sign()) {
    refuse("--codec vote needs --optimizer signum or lion: a vote gives signs, and {} needs sizes.",
           name_in(kOptimizers, asked.rule));
  }
  asked.clip_norm = asked.clip_value = 0;
  asked.only_tables_have_state = true;
  return asked;
}

SyncMemory sync_memory(const Device& device, const ExchangePlan& plan,
                       const LocalStepSettings& local, const Parameters& parameters,
                       double optimizer, double optimizer_state) {
  const auto weights = static_cast<double>(sizeof(float) * parameters.flat_size());
  const bool is_whole_node = !local.divides_job() || workers_are_nodes(plan);
  const int in_node =
      is_whole_node ? static_cast<int>(std::ranges::count(plan.topology.node_of, 0)) : 1;
  const ExchangePlan steps =
      local.divides_job() ? plan_within_worker(Topology::one_node(in_node)) : plan;
  const int workers = local.divides_job() ? plan.turns() : 1;
  const double sum =
      steps.turns() > 1 ? static_cast<double>(parameters.gradient().size_bytes()) : 0;
  const double momentum = plan.compressed.codec == Codec::kVote ? weights : 0;
  SyncMemory memory{workers * optimizer + sum + 2 * steps.turns() * momentum,
                    steps.scratch_bytes(device, parameters)};
  if (!local.are_taken()) {
    memory.saved_by_leader = optimizer_state + plan.shards() * momentum;
    return memory;
  }
  // The global weights and their momentum. Each worker's weights as it sent them and as they are
  // during a save, and perhaps its remainder.
  const int own_copies = local.is_sparse ? 3 : 2;
  memory.on_host = (2 + own_copies * workers) * weights / in_node;
  memory.saved_by_leader = 2 * weights;
  memory.saved_by_workers = workers * (own_copies * weights + optimizer_state);
  return memory;
}

}  // namespace lockstep
