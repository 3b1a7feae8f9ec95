#pragma once

#include <atomic>
#include <optional>

#include "io/file.h"
#include "ops/base/ticker.h"

namespace lockstep::io {

// The number of the Slurm job or of the supervised run that this process belongs to, or null.
const char* job_id();

// Exclusive write access to a folder. It needs no file locks, which fail on some cluster file
// systems: the holder writes its identity to a file, and touches that file as a heartbeat.
class Lease {
 public:
  static constexpr double kExpirySeconds = 60;

  // Refuses a folder that another job holds. It takes over from a dead process of this host, from
  // an earlier start of the same job, and from any holder that has been silent for too long.
  explicit Lease(const Path& folder);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  // Both fail if another job has taken over. `check_cheaply` trusts the last heartbeat: no I/O.
  void check() const;
  void check_cheaply() const;

 private:
  void take() const;
  void refuse_if_held(const Path& fresh_file) const;

  Path path_;
  std::string mine_;
  std::atomic<bool> lost_ = false;
  std::optional<Ticker> heartbeat_;
};

}  // namespace lockstep::io
