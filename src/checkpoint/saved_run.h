#pragma once

#include <map>
#include <set>

#include "src/checkpoint/saved_json.h"
#include "src/checkpoint/saved_model.h"
#include "src/sync/site_state.h"
#include "src/sync/worker.h"

namespace lockstep {

// Where a run was computed. A resume gives the same bits only where this is the same.
struct Origin {
  std::string version;
  std::string build;
  std::string device;
  std::vector<std::string> plain_ops;  // On a GPU, those that did without a library's plan.
};

// Under local steps, a file with some of one worker's own state.
struct WorkerPart : io::Part {
  int worker = 0;
};

std::vector<WorkerPart> worker_parts_of(const io::Checkpoint& checkpoint);

void put_position(io::Checkpoint& part, const WorkerPosition& position);
WorkerPosition position_in(const io::Checkpoint& part);

Json attendance_json(const SiteState& site);  // A list, by site.

// All of a checkpoint but its arrays. docs/checkpoints.md describes how it is stored.
struct SavedRun : SavedModel {
  std::map<std::string, std::string> digests;  // Of the data files, by the flag that names them.
  Index train_samples = 0;                     // In an epoch.
  ExchangePlan plan;
  TrainState state;
  SiteState site;
  Origin origin;
  std::vector<WorkerPart> worker_parts;
  std::set<std::string> config_keys;  // The flags that its config file gave.

  void write_to(io::Checkpoint& checkpoint) const;
  static SavedRun read_from(const io::Checkpoint& checkpoint);
};

}  // namespace lockstep
