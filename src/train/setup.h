#pragma once

#include "ops/base/trace.h"
#include "src/checkpoint/out_folder.h"
#include "src/train/initial_model.h"
#include "src/train/stepper.h"
#include "src/train/train_data.h"

namespace lockstep {

// Everything that a run needs, made in the order that finds bad input soonest, and brought to the
// state of the checkpoint in --out if there is one. Every rank makes it at the same time.
class Setup {
 public:
  // Completes the settings, from the checkpoint and from their defaults.
  Setup(World& world, const cli::Flags& flags, TrainSettings& settings);

  const OutFolder& folder() const { return *folder_; }  // On the leader.
  const TrainData& data() const { return data_; }
  Replica& replica() { return *replica_; }
  Stepper& stepper() { return *stepper_; }
  Trace* trace() { return trace_.get(); }
  SavedRun& run() { return run_; }
  bool resumed() const { return saved_.has_value(); }

  void print_summary() const;

 private:
  void find_checkpoint();
  std::optional<InheritedTask> find_inherited_task(const cli::Flags& flags);
  Model define_run(const cli::Flags& flags);
  void continue_saved_run(const Parameters& parameters);
  Index most_samples() const;
  void allocate(Model model);
  void adopt_library_plans();
  void load_state();
  void add_notes(const std::vector<std::string>& notes);

  World& world_;
  TrainSettings& settings_;
  std::vector<std::string> notes_;
  std::unique_ptr<OutFolder> folder_;
  std::optional<io::Checkpoint> checkpoint_;
  std::optional<SavedRun> saved_;
  std::optional<io::Checkpoint> initial_;
  std::string memory_;
  SavedRun run_;
  Hardware hardware_;
  std::unique_ptr<Trace> trace_;
  TrainData data_;
  std::unique_ptr<Replica> replica_;
  std::unique_ptr<Stepper> stepper_;
};

}  // namespace lockstep
