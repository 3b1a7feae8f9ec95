#pragma once

#include "src/data/images.h"
#include "src/data/new_data.h"
#include "src/model/loss.h"
#include "src/model/model.h"
#include "src/optim/optimizer.h"
#include "src/optim/rate_schedule.h"
#include "src/sync/exchange_plan.h"

namespace lockstep {

// Remarks for the user, which are printed after the summary of a run's setup.
struct Notes : std::vector<std::string> {
  void add(const std::vector<std::string>& more) { insert(end(), more.begin(), more.end()); }
};

struct ImageSettings {
  std::string crop;
  Augmentation augmentation;
  bool normalize = false;
  std::optional<bool> channels_first;
};

struct DataSettings {
  DataFiles train;
  DataFiles valid;
  DataFiles test;
  double valid_split = 0;
  Index valid_size = 0;
  TextSettings text;
  io::Path tokenizer;
  TableSettings tables;
  ImageSettings images;
  bool are_pictures = false;  // --train is a folder of them.

  bool is_table() const { return !tables.targets.empty(); }
  bool is_text() const { return !is_table() && !are_pictures && train.labels.empty(); }
};

struct OutputSettings {
  io::Path folder;
  io::Path trace;
  bool traces_ops = false;
  Index checkpoint_every = 0;
  double checkpoint_interval = 0;
  Index keep = 0;
};

enum class Recompute { kAuto, kNone, kAll };

// What the flags of `train` say. Their defaults and meanings stand in add_train_flags.
struct TrainSettings {
  DataSettings data;
  Index valid_every = 0;
  std::string model;
  io::Path init;
  io::Path from;
  bool replace_last = false;
  std::vector<std::string> freeze;
  LossKind loss = LossKind::kSoftmax;
  double label_smoothing = 0;
  std::string class_weights;
  std::optional<Precision> precision;  // Empty for auto, until the model is known.
  Recompute recompute = Recompute::kAuto;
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
  // The flags that a checkpoint does not keep, but that `train --out RUN` alone needs again.
  std::map<std::string, std::string> local_flags;

  Key key(Purpose purpose) const { return key_for(seed, purpose); }
};

void add_train_flags(cli::Flags& flags, TrainSettings& settings);

// Without --train, takes the files and other local flags of the last start. Then notes this
// start's.
void recall_local_flags(const Job& job, cli::Flags& flags, TrainSettings& settings);

// Refuses flags that are missing or contradict each other. Needs no checkpoint.
void check_train_flags(const cli::Flags& flags, const TrainSettings& settings);

// Fills in the defaults that depend on other settings. Returns notes for the user.
std::vector<std::string> resolve_settings(const cli::Flags& flags, TrainSettings& settings);

}  // namespace lockstep
