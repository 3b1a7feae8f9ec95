#pragma once

#include "src/checkpoint/saved_run.h"
#include "src/monitor/step_times.h"

namespace lockstep {

// starts.json: what each start of a run was given, and where its time went.
class StartsLog {
 public:
  using Flags = std::map<std::string, std::string>;

  // What `train --out RUN` alone needs to repeat a start.
  struct Recalled {
    Flags local;    // No checkpoint keeps these.
    Flags pending;  // These are in none until the start has saved one.
  };

  // Forgets starts after the step that this one begins from.
  StartsLog(io::Path path, const SavedRun& run, std::vector<std::string> hosts, double bytes_saved,
            const Recalled& flags, const io::Check& may_write);

  // Those of the last start in this file, if it names any. Refuses a damaged file.
  static Recalled last_flags(const io::Path& path);

  // Both replace the file. `times` has each rank's.
  void write_pending(const io::Check& last_check) const;
  void write(Index last_step, const std::vector<StepTimes>& times,
             const io::Check& last_check) const;

 private:
  io::Path path_;
  std::string starts_;  // JSON, with this one last.
};

}  // namespace lockstep
