#pragma once

#include "src/job/hardware.h"
#include "src/model/parameters.h"

namespace lockstep {

// A site is a job that meets the others only in a store.
struct SiteSettings {
  std::string store;
  std::vector<Index> shares;  // Of a batch, for each site. Empty if this job is the whole run.
  Index site = -1;
  Index min_sites = 0;
  double wait = 0;

  bool is_on() const { return !shares.empty(); }
  int count() const { return static_cast<int>(shares.size()); }
  Range share_of(Range batch, Index of_site) const;
};

struct LocalStepSettings {
  Index every = 1;   // With 1 there are none, except between sites.
  Index delay = -1;  // Workers apply each average this many steps after they sent it.
  std::optional<double> outer_rate;
  std::optional<double> outer_momentum;
  bool is_sparse = false;  // That codec takes the place of the exchange's.
  std::optional<double> sparse_share;
  SiteSettings sites;

  bool are_taken() const { return every > 1 || sites.is_on(); }
  bool divides_job() const { return every > 1 && !sites.is_on(); }  // Into several workers.
  // Fills in the defaults, or drops what is not used.
  void resolve();
};

struct ExchangeSettings {
  Codec codec = Codec::kFp32;
  Algorithm algorithm = Algorithm::kAuto;
  Index shards = 0;
  LocalStepSettings local;

  // Those for the ranks of this job. A site's codec is for its updates, and not for its gradients.
  ExchangeSettings within_job(const Topology& topology) const;
};

// The resolved values of --shards, --allreduce and --codec. Checkpoints keep it.
struct ExchangePlan {
  Topology topology;
  Method compressed;  // For the large matrices.
  Method fp32;        // For everything else.
  std::string reason;

  int ranks() const { return topology.ranks(); }
  int shards() const { return compressed.shards(ranks()); }
  int turns() const { return compressed.turns(ranks()); }
  int shard_in(int turn, int rank) const { return turn * ranks() + rank; }
  // One rank that was not asked for shards has nothing to send, and skips the codec.
  bool exchanges() const { return ranks() > 1 || compressed.fixed_shards > 0; }

  // Rows of tables take at least 16 bits: most of them are zero on most shards.
  Method for_tables() const;
  Method for_min_4bit() const;
  // How each region of the parameters but the tables would travel under this codec.
  using Region = std::pair<Method, Range>;
  std::vector<Region> regions(const Parameters& parameters, Codec codec) const;

  double scratch_bytes(const Device& device, const Parameters& parameters) const;
  // All ranks call it together.
  Communicator connect(const ProcessGroup& group, Device& device, Backend backend) const;
  std::string describe(const Communicator& communicator) const;

  bool gives_same_bits_as(const ExchangePlan& other) const;
};

ExchangePlan plan_exchange(const ExchangeSettings& settings, const Hardware& hardware,
                           const Parameters& parameters);

// For a resume: stays as close to the saved plan as these ranks allow.
ExchangePlan continue_exchange(const ExchangePlan& saved, ExchangeSettings settings,
                               const Hardware& hardware, const Parameters& parameters);

}  // namespace lockstep
