#include "src/sync/exchange_plan.h"

#include "collectives/outer/layout.h"
#include "collectives/tensor_codec.h"

namespace lockstep {
namespace {

void check_method(const Method& method, NativeSum native) {
  const std::optional<Objection> objection = objection_to(method, native);
  if (!objection) return;
  refuse("--allreduce {} cannot be used with {}: {}. Use ring, tree or direct.",
         name_in(kAlgorithms, method.algorithm),
         objection->to == Objection::To::kShards ? "--shards"
         : objection->to == Objection::To::kCodec
             ? fmt::format("--codec {}", name_in(kCodecs, method.codec))
             : "MPI between GPUs",
         objection->reason);
}

}  // namespace

// With equal shares, a site takes what a shard of its number would.
Range SiteSettings::share_of(Range batch, Index of_site) const {
  if (!is_on()) return batch;
  const Index first = std::reduce(shares.begin(), shares.begin() + of_site);
  const Index all = std::reduce(shares.begin(), shares.end());
  return {piece_of(batch, first, all).begin, piece_of(batch, first + shares[of_site] - 1, all).end};
}

// Between nodes it takes the default codec, unless the bits are to be the same on any ranks.
ExchangeSettings ExchangeSettings::within_job(const Topology& topology) const {
  ExchangeSettings inside = *this;
  if (local.sites.is_on())
    inside.codec = topology.nodes() > 1 && shards == 0 && algorithm != Algorithm::kNative
                       ? Codec::kFp16
                       : Codec::kFp32;
  return inside;
}

void LocalStepSettings::resolve() {
  if (!are_taken()) {
    *this = {.sites = sites};
    return;
  }
  if (delay < 0) delay = every / (sites.is_on() ? 2 : 4);
  sparse_share =
      is_sparse ? std::optional(sparse_share.value_or(outer::kDefaultSparseShare)) : std::nullopt;
  outer_rate = outer_rate.value_or(outer::default_outer_rate(is_sparse));
  outer_momentum = outer_momentum.value_or(0);
  if (delay >= every) refuse("--sync-delay {} must be less than --sync-every {}.", delay, every);
}

double ExchangePlan::scratch_bytes(const Device& device, const Parameters& parameters) const {
  if (!exchanges()) return 0;
  const auto of = [&](const Method& method, Index length) {
    return Communicator::scratch_bytes(method, topology, device, length);
  };
  return static_cast<double>(std::max(
      {of(compressed, parameters.compressed().size()),
       of(for_min_4bit(), parameters.min_4bit().size()), of(fp32, parameters.fp32().size()),
       of(for_tables(), std::ssize(parameters.gradient()) - parameters.fp32().end)}));
}

Communicator ExchangePlan::connect(const ProcessGroup& group, Device& device,
                                   Backend backend) const {
  // Shared memory serves only `direct`.
  if (backend == Backend::kAuto && compressed.algorithm != Algorithm::kDirect)
    backend = Backend::kNetwork;
  return {group, device, backend, compressed.algorithm == Algorithm::kNative};
}

std::string ExchangePlan::describe(const Communicator& communicator) const {
  return fmt::format("{} in {}, by {} ({}) over {}", name_in(kCodecs, compressed.codec),
                     count_of(shards(), "shard"), name_in(kAlgorithms, compressed.algorithm),
                     reason, communicator.transport());
}

Method ExchangePlan::for_tables() const {
  return {sums_in_shard_order(compressed, ranks()) ? Algorithm::kDirect : compressed.algorithm,
          is_below_16_bits(compressed.codec) ? Codec::kFp16 : compressed.codec,
          compressed.fixed_shards};
}

Method ExchangePlan::for_min_4bit() const {
  return {compressed.algorithm, codec_for(Compression::kMin4Bit, compressed.codec),
          compressed.fixed_shards};
}

std::vector<ExchangePlan::Region> ExchangePlan::regions(const Parameters& parameters,
                                                        Codec codec) const {
  ExchangePlan plan = *this;
  plan.compressed.codec = codec;
  return {{plan.compressed, parameters.compressed()},
          {plan.for_min_4bit(), parameters.min_4bit()},
          {fp32, parameters.fp32()}};
}

bool ExchangePlan::gives_same_bits_as(const ExchangePlan& other) const {
  if (shards() != other.shards() || exchanges() != other.exchanges()) return false;
  const auto alike = [&](const Method& mine, const Method& theirs) {
    if (sums_in_shard_order(mine, ranks()) && sums_in_shard_order(theirs, other.ranks()))
      return true;
    if (mine.algorithm == Algorithm::kHierarchical && topology.node_of != other.topology.node_of)
      return false;
    return mine == theirs && ranks() == other.ranks();
  };
  return alike(compressed, other.compressed) && alike(fp32, other.fp32);
}

ExchangePlan plan_exchange(const ExchangeSettings& settings, const Hardware& hardware,
                           const Parameters& parameters) {
  const Topology& topology = hardware.topology;
  const int shards = static_cast<int>(settings.shards);
  if (shards > 0 && shards < topology.ranks()) {
    refuse("--shards {} is fewer than the {} ranks. Use more shards or fewer ranks.", shards,
           topology.ranks());
  }
  ExchangePlan plan{topology,
                    {settings.algorithm, settings.codec, shards},
                    {settings.algorithm, Codec::kFp32, shards}};
  check_method(plan.compressed, hardware.native_sum());
  const Choice choice = choose_algorithm(plan.compressed, topology, parameters.min_4bit().end);
  plan.compressed.algorithm = choice.algorithm;
  plan.reason = choice.reason;
  plan.fp32.algorithm = choose_algorithm(plan.fp32, topology, parameters.fp32().size()).algorithm;
  return plan;
}

ExchangePlan continue_exchange(const ExchangePlan& saved, ExchangeSettings settings,
                               const Hardware& hardware, const Parameters& parameters) {
  const int ranks = hardware.topology.ranks();
  if (ranks == saved.ranks()) {
    check_method(saved.compressed, hardware.native_sum());
    return {hardware.topology, saved.compressed, saved.fp32,
            settings.algorithm == Algorithm::kAuto ? "as in the checkpoint" : "as asked"};
  }
  if (settings.shards > 0 || (ranks < saved.shards() && takes_shards(saved.compressed.algorithm))) {
    settings.shards = std::max(ranks, saved.shards());
  }
  return plan_exchange(settings, hardware, parameters);
}

}  // namespace lockstep
