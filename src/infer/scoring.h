#pragma once

#include <set>

#include "src/checkpoint/saved_model.h"
#include "src/data/new_data.h"
#include "src/infer/replica.h"
#include "src/job/hardware.h"

// What the commands that run a checkpoint on new samples share.
namespace lockstep {

struct ScoringSettings {
  bool computes_in_fp32 = false;  // Otherwise in the precision of training.
  io::Path checkpoint;
  DataFiles files;
  ReadSettings reading;
  std::vector<std::string> kept_columns;
  Transparency transparency = Transparency::kAuto;
  Index context = 0;
  std::string documents;  // These two are their flags' words, or empty.
  std::string loss_on;
  HardwareSettings hardware;
};

void add_scoring_flags(cli::Flags& flags, ScoringSettings& settings);

// Every rank makes it at the same time. The settings get their defaults from the checkpoint.
struct Scoring {
  Scoring(Job& job, const cli::Flags& flags, ScoringSettings& settings, bool needs_labels);

  // Takes at most saved.evaluation_block samples.
  ConstTensor forward(const Selection& selection, const Pass::Watcher& watch_input = {}) const;

  // Every rank calls it before results are given out. It fails if the data's file has changed.
  void check_unchanged(const Job& job) const;

  std::unique_ptr<Device> device;
  io::Checkpoint checkpoint;
  SavedModel saved;
  std::unique_ptr<Dataset> data;
  std::unique_ptr<Replica> replica;
};

// Writes a prediction for each sample, in their order. With no path they go to standard output.
void predict(const Job& job, const Scoring& scoring, const ScoringSettings& settings,
             const io::Path& out);

// What a checkpoint's model is to be run on.
struct InferenceUse {
  Capacity capacity;
  bool has_loss = false;
  std::set<PassShape> passes;  // Those that the libraries should plan for.
  std::string advice;          // What would make its activations smaller.
};

// Every rank calls it. Refuses a model that does not fit in memory, and adds notes for the user.
std::unique_ptr<Replica> load_replica(const Job& job, Device& device,
                                      const io::Checkpoint& checkpoint, const SavedModel& saved,
                                      const InferenceUse& use, std::vector<std::string>& notes);

}  // namespace lockstep
