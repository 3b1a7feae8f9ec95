#pragma once

#include "src/data/training/data_settings.h"
#include "src/model/loss.h"
#include "src/model/model.h"
#include "src/monitor/starts.h"
#include "src/optim/optimizer.h"
#include "src/optim/rate_schedule.h"
#include "src/sync/exchange_plan.h"

namespace lockstep {

// Remarks for the user, which are printed after the summary of a run's setup.
struct Notes : std::vector<std::string> {
  void add(const std::vector<std::string>& more) { insert(end(), more.begin(), more.end()); }
};

struct OutputSettings {
  io::Path folder;
  io::Path trace;
  bool traces_ops = false;
  Index checkpoint_every = 0;
  double checkpoint_interval = 0;
  Index keep = 0;
  double part_mib = 0;

  Index part_bytes() const { return static_cast<Index>(part_mib * (1 << 20)); }
};

enum class Recompute { kAuto, kNone, kAll };
enum class PartitionChoice { kAuto, kNone, kNode };

using FlagValues = std::map<std::string, std::string>;

// The settings of a run. flags.cpp has their meanings and defaults, and resolve.h makes them.
struct TrainSettings {
  DataSettings data;
  Index valid_every = 0;
  std::string model;
  io::Path init;
  io::Path from;
  bool replace_last = false;
  std::vector<std::string> freeze;
  AdapterSettings lora;
  LossKind loss = LossKind::kSoftmax;
  double label_smoothing = 0;
  std::string class_weights;
  std::optional<Precision> precision;  // Empty for auto, which depends on the model.
  Recompute recompute = Recompute::kAuto;
  PartitionChoice partition = PartitionChoice::kAuto;
  OptimizerSettings optimizer;
  RateSchedule schedule;
  Index batch = 0;
  Index micro_batch = 0;
  Index epochs = 0;
  Index steps = 0;
  Index epoch_size = 0;
  Index patience = 0;
  Index stop_after = -1;
  double time_limit = 0;
  ExchangeSettings exchange;
  Index seed = 0;
  HardwareSettings hardware;
  OutputSettings output;
  bool dry_run = false;
  bool json = false;
  std::vector<std::string> allow_change;

  FlagValues defining;  // Those that decide the result, which a checkpoint keeps.
  StartsLog::Recalled recalled;
  std::set<std::string> config_keys;  // The flags that the run's config file gives.
  std::map<std::string, cli::Source> sources;

  bool allows_change(const std::string& flag) const {
    return std::ranges::any_of(allow_change, [&](const std::string& key) {
      return key == flag || key + "-labels" == flag;
    });
  }
  Key key(Purpose purpose) const { return key_for(seed, purpose); }
};

}  // namespace lockstep
