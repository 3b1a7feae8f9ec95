#pragma once

#include "src/supervise/cluster.h"

namespace lockstep::supervise {

struct Policy {
  std::string program;
  Index min_nodes = 0;  // 0: half of the cluster's.
  Index max_restarts = 5;
  bool takes_seed_from_array = false;
};

// Trains, and after a lost rank goes on with the hosts that still answer. It has the job requeued
// if too few do, or if the run stopped with a checkpoint. Returns the exit status.
int supervise_training(const Cluster& cluster, const Policy& policy, const Words& flags);

// Launches another command, once.
int supervise_command(const Cluster& cluster, const Policy& policy, const Words& command);

}  // namespace lockstep::supervise
