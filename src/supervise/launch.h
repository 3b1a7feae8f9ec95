#pragma once

#include "src/checkpoint/saved_json.h"
#include "src/supervise/cluster.h"

namespace lockstep::supervise {

// From now on SIGUSR1, SIGTERM and SIGINT reach a running launcher as SIGUSR1, which leaves the
// ranks time to save.
void pass_on_signals();
bool was_signalled();

struct Launch {
  Words command;
  std::string first_host;
  io::Path out;                   // May be empty.
  double heartbeat_timeout = 30;  // These two are the flags of the run.
  double timeout = 300;
};

struct Ending {
  int status = 0;
  Json summary = Json::object();  // Empty unless this launch wrote it.
  // The first failure that it printed, which has to tell where no summary does.
  enum class Message { kNone, kLostRank, kOtherError } message = Message::kNone;
};

// Runs a launcher, and copies its standard error. A launcher may wait for ever once its ranks or
// their hosts are gone, so then it is ended.
Ending run_launcher(const Cluster& cluster, const Launch& launch);

}  // namespace lockstep::supervise
