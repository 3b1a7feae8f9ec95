#pragma once

#include <future>

#include "src/monitor/metrics_log.h"
#include "src/monitor/starts.h"
#include "src/train/setup.h"

namespace lockstep {

// Takes snapshots of a run, and writes them while it goes on.
class Saver {
 public:
  // `metrics` is the leader's.
  Saver(const World& world, const TrainSettings& settings, Setup& setup, MetricsLog* metrics);

  // Every rank calls these. All three fail if the ranks' weights differ, or if a write has failed.
  void save();
  void wait();
  std::string weights_digest() const;

  // On the leader, between steps: fails as soon as a write has, or another job has the folder.
  void check();

  double seconds_since_save() const;
  double longest_save() const { return longest_save_; }

 private:
  io::Checkpoint weights() const;
  void join();

  const World& world_;
  const TrainSettings& settings_;
  Setup& setup_;
  MetricsLog* metrics_;
  std::optional<StartsLog> starts_;  // On the leader.
  double saved_at_;
  double longest_save_ = 0;
  std::future<double> writing_;  // How long it took.
};

}  // namespace lockstep
