#pragma once

#include <map>
#include <vector>

#include "io/file.h"
#include "src/monitor/step_times.h"

namespace lockstep::report {

struct Sample {
  double step = 0;
  double seconds = 0;
  double value = 0;
};

// A run's history, as read from the files in its folder.
struct History {
  struct Start {
    Index first_step = 0;
    Index steps = 0;
    std::string device;
    std::vector<std::string> hosts;
    std::vector<StepTimes> times;  // Indexed by rank.
  };

  struct Confusion {
    std::string data;  // validation or test
    std::vector<std::string> classes;
    std::vector<std::vector<Index>> counts;  // By true class, and then by prediction.
  };

  struct Site {
    Index rounds = 0;
    Index samples = 0;
    Index samples_left_out = 0;
    std::vector<std::pair<Index, Index>> absences;  // Each from its first round to its last.
  };

  std::string name;
  std::string status;
  std::string waiting;  // Why a site has stopped.
  Index steps = 0;
  double seconds = 0;
  double bytes_sent = 0;  // Counts only what rank 0 sent.
  double bytes_saved = 0;
  std::vector<Sample> training_loss;
  std::vector<Sample> rate;
  std::vector<Sample> gradient_norm;
  std::map<std::string, std::vector<Sample>> validation;  // By the name of the score.
  std::map<std::string, double> test;                     // Those of best.h5.
  std::vector<Start> starts;
  std::vector<Confusion> confusions;
  std::vector<Site> sites;
  std::map<std::string, std::string> settings;
};

// The run may still be going.
History read_history(const io::Path& folder);

}  // namespace lockstep::report
