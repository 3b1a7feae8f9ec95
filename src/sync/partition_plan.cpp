#include "src/sync/partition_plan.h"

#include <map>

#include "src/sync/reducer.h"

namespace lockstep {
namespace {

using Owners = std::map<const Parameter*, int>;

Range padded(const Parameter& matrix) {
  return {matrix.range.begin, round_up(matrix.range.end, kBlock)};
}

// The costliest first, each to the member that has the least so far.
template <class Cost>
void deal_out(std::vector<Muon::Matrices> batches, const Cost& cost, int members, Owners& owners) {
  std::stable_sort(batches.begin(), batches.end(),
                   [&](const auto& one, const auto& other) { return cost(one) > cost(other); });
  std::vector<double> loads(members);
  for (const Muon::Matrices& batch : batches) {
    const auto least = std::ranges::min_element(loads);
    *least += cost(batch);
    for (const Parameter* matrix : batch) owners[matrix] = static_cast<int>(least - loads.begin());
  }
}

// Muon needs its matrices whole, and --max-norm all of them.
Owners whole_matrices(const Parameters& parameters, const Muon::Matrices& large,
                      const Device& device, const OptimizerSettings& optimizer, int members) {
  Owners owners;
  if (optimizer.is_muon()) {
    std::vector<Muon::Matrices> batches = Muon::batches_of(parameters, device.is_host());
    std::erase_if(batches, [&](const Muon::Matrices& batch) {
      return std::ranges::count(large, batch.front()) == 0;
    });
    deal_out(std::move(batches), Muon::cost_of, members, owners);
  }
  std::vector<Muon::Matrices> others;
  for (const Parameter* matrix : large) {
    if (optimizer.max_norm > 0 && !owners.contains(matrix)) others.push_back({matrix});
  }
  deal_out(
      std::move(others),
      [](const Muon::Matrices& one) { return static_cast<double>(one.front()->range.size()); },
      members, owners);
  return owners;
}

void add_even_spans(Range range, Index segment, Partition& partition) {
  for_each_piece(range.size(), segment, [&](Range piece) {
    partition.spans.push_back(
        {{range.begin + piece.begin, range.begin + piece.end}, Partition::kEvenly});
  });
}

// Each span is a segment of the reducer's exchange, so that the chunk which a rank sums is its own.
void follow_buckets(const Model& model, const Device& device, const ExchangePlan& plan,
                    Partition& partition) {
  const Parameters& parameters = model.parameters();
  const auto add = [&](const Method& method, Range bucket) {
    const Chunking chunking = Communicator::chunking_for(method, plan.ranks(), device);
    partition.unit = chunking.unit;
    add_even_spans(bucket, chunking.segment, partition);
  };
  Index end = 0;
  model.announce_gradients([&](const Parameter& ready) {
    const Range bucket = bucket_until(ready, end, parameters, device);
    add(plan.compressed, bucket);
    end = bucket.end;
  });
  add(plan.compressed, {end, parameters.compressed().end});
  add(plan.for_min_4bit(), parameters.min_4bit());
}

}  // namespace

Partition plan_partition(const Model& model, const Device& device, const ExchangePlan& plan,
                         const LocalStepSettings& local, const OptimizerSettings& optimizer,
                         int rank) {
  const Parameters& parameters = model.parameters();
  const Topology& topology = plan.topology;
  Muon::Matrices large;
  std::ranges::copy_if(parameters.all(), std::back_inserter(large), [&](const Parameter* one) {
    return one->range.begin < parameters.fp32().begin;
  });
  if (large.empty() || topology.nodes() == topology.ranks() ||
      (local.divides_job() && !workers_are_nodes(plan)))
    return {};
  std::ranges::sort(large, {}, [](const Parameter* matrix) { return matrix->range.begin; });

  Partition partition{
      .member = topology.local_rank(rank),
      .unit = kBlock,
      .divides_master = !device.is_host() && working_type(model.precision()) != DType::kFp32};
  for (int other = 0; other < topology.ranks(); ++other) {
    if (topology.node_of[other] == topology.node_of[rank]) partition.ranks.push_back(other);
  }
  const ExchangePlan steps =
      local.divides_job() ? plan_within_worker(Topology::one_node(partition.members())) : plan;
  const Owners owners = whole_matrices(parameters, large, device, optimizer, partition.members());
  partition.scatters = owners.empty() && can_scatter(steps.compressed, steps.topology);
  if (partition.scatters) {
    follow_buckets(model, device, steps, partition);
  } else {
    const Index chunk = Index{1} << (device.is_host() ? 18 : 21);
    for (const Parameter* matrix : large) {
      owners.contains(matrix)
          ? partition.spans.push_back({padded(*matrix), owners.at(matrix)})
          : add_even_spans(padded(*matrix), chunk * partition.members(), partition);
    }
  }
  // Layers read such a matrix in fp32, so every rank keeps that.
  for (const Parameter* matrix : large) {
    if (matrix->is_operand || !partition.divides_master) continue;
    for (Partition::Span& span : partition.spans) {
      if (span.range.begin < matrix->range.end && matrix->range.begin < span.range.end)
        span.owner = Partition::kEveryone;
    }
  }
  return partition;
}

}  // namespace lockstep
