#pragma once

#include "collectives/outer/loop.h"
#include "collectives/outer/store_exchange.h"
#include "src/sync/site_state.h"
#include "src/sync/worker.h"

namespace lockstep {

// What a job brings to a run across sites. Only the leader's counts, but for `must_stop`.
struct SiteEntry {
  std::map<std::string, std::string> settings;  // Those that all sites must have alike.
  std::string identity;
  std::function<void(outer::StoredRun&)> after_joining;
  std::function<Index(int site, Index round)> samples_of;
  std::function<bool()> must_stop;  // Every rank asks it while it waits for other sites.
  std::function<void(const std::string&)> note;
};

// Runs the library's outer loop on the first rank of each worker, and lets the worker's other ranks
// wait with it. Every rank calls each function that is not const.
class Rounds {
 public:
  // The context is that of the job. For a dry run it takes no memory, and opens no store.
  Rounds(const SyncContext& context, const LocalStepSettings& settings, const outer::Rule& rule,
         int threads, std::span<const WorkerRanks> workers, bool is_dry);

  const outer::Layout& layout() const { return layout_; }
  outer::Loop* loop() const { return loop_.get(); }  // Null on the other ranks.

  // For a site, once the loop has the global weights. It refuses one that differs from the others.
  void join(SiteEntry entry, SiteState saved);
  const SiteState& site_state() const { return site_; }

  void start(Index round, bool is_trial);
  void catch_up();
  void tell_of_divergence(Index round);  // To the other sites, if the store answers soon.
  // Waits for what was started. Returns false if a site has to stop instead.
  bool finish();
  // Why it had to. From then on nothing is started.
  const std::optional<Error>& stall() const { return stall_; }

 private:
  enum class Outcome { kWaiting, kDone, kStalled, kFailed };

  Outcome poll(double seconds);
  Outcome poll_job();
  Outcome poll_sites(double waited);
  void take_records();

  const SyncContext& context_;
  const LocalStepSettings& settings_;
  ProcessGroup worker_;
  outer::Layout layout_;
  outer::Signals signals_;
  std::unique_ptr<outer::StoredRun> run_;
  SiteEntry entry_;
  SiteState site_;
  bool is_under_way_ = false;
  std::optional<Error> failure_;  // On a first rank, until it is shared.
  std::optional<Error> stall_;
  std::unique_ptr<outer::Loop> loop_;  // Its thread uses the above.
};

}  // namespace lockstep
