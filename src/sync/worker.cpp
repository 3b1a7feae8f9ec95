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
  if (!local.are_taken()) return {{0, job, plan, shards}};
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
  return !local.are_taken() ? 1 : workers_are_nodes(plan) ? plan.topology.nodes() : plan.shards();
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

SyncMemory sync_memory(const ExchangePlan& plan, const LocalStepSettings& local,
                       const Parameters& parameters, double optimizer, double optimizer_state) {
  const auto weights = static_cast<double>(sizeof(float) * parameters.flat_size());
  const int turns = plan.turns();
  if (local.are_taken()) {
    // The global weights, their momentum, the average and perhaps its sum; and each worker's
    // weights as it sent them and, if the rank has several workers, as they are.
    const int copies = turns > 1 ? 4 + 2 * turns : 4;
    return {copies * weights + turns * optimizer, 2 * weights,
            turns * (2 * weights + optimizer_state)};
  }
  const double sum = turns > 1 ? static_cast<double>(parameters.gradient().size_bytes()) : 0;
  const double momentum = plan.compressed.codec == Codec::kVote ? weights : 0;
  return {optimizer + sum + 2 * turns * momentum, optimizer_state + plan.shards() * momentum};
}

}  // namespace lockstep
