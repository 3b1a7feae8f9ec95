#pragma once

#include "src/checkpoint/saved_model.h"
#include "src/data/new_data.h"
#include "src/infer/replica.h"
#include "src/job/hardware.h"

// What the commands that run a checkpoint on new samples share.
namespace lockstep {

struct ScoringSettings {
  io::Path checkpoint;
  DataFiles files;
  TableSettings tables;
  HardwareSettings hardware;
};

void add_scoring_flags(cli::Flags& flags, ScoringSettings& settings);

// Every rank makes it at the same time.
struct Scoring {
  Scoring(Job& job, const cli::Flags& flags, ScoringSettings settings, bool needs_labels);

  // Takes at most saved.evaluation_block samples.
  ConstTensor forward(const Selection& selection, const Pass::Watcher& watch_input = {}) const;

  std::unique_ptr<Device> device;
  io::Checkpoint checkpoint;
  SavedModel saved;
  std::unique_ptr<Dataset> data;
  std::unique_ptr<Replica> replica;
};

// Writes a prediction for each sample, in their order. With no path they go to standard output.
void predict(const Job& job, const Scoring& scoring, const io::Path& out);

// Loads the weights of any kind of checkpoint.
void load_weights(const io::Checkpoint& checkpoint, Replica& replica);

// Refuses an --out that cannot be written, or that is one of the inputs.
void check_output_path(const io::Path& out, const std::vector<io::Path>& inputs);

}  // namespace lockstep
