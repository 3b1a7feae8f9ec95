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
  std::vector<std::string> kept_columns;
  std::string text_field;
  Index context = 0;
  HardwareSettings hardware;
};

void add_scoring_flags(cli::Flags& flags, ScoringSettings& settings);

// Every rank makes it at the same time.
class Scoring {
 public:
  Scoring(Job& job, const cli::Flags& flags, ScoringSettings settings, bool needs_labels);

  // Takes at most saved.evaluation_block samples.
  ConstTensor forward(const Selection& selection, const Pass::Watcher& watch_input = {}) const;

  // Every rank calls it before results are given out. It fails if the data's file has changed.
  void check_unchanged(const Job& job) const;

  std::unique_ptr<Device> device;
  io::Checkpoint checkpoint;
  SavedModel saved;
  std::unique_ptr<Dataset> data;
  std::unique_ptr<Replica> replica;

 private:
  Model model() const;
  void make_replica(const Job& job, std::vector<std::string>& notes);
};

// Writes a prediction for each sample, in their order. With no path they go to standard output.
void predict(const Job& job, const Scoring& scoring, const ScoringSettings& settings,
             const io::Path& out);

// Loads the weights of any kind of checkpoint. Every rank of the group calls it.
void load_weights(const ProcessGroup& group, const io::Checkpoint& checkpoint, Replica& replica);

}  // namespace lockstep
