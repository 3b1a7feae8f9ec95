#pragma once

#include <atomic>
#include <optional>

#include "io/file.h"
#include "ops/base/ticker.h"

namespace lockstep::io {

// The right to write in a folder. It needs no file locks, which fail on some cluster file systems:
// the holder names itself in a file, and touches that file while it lives.
class Lease {
 public:
  static constexpr double kExpirySeconds = 60;

  // Refuses a folder that another job holds. It takes over from a dead process of this host, from
  // an earlier start of the same Slurm job, and from any holder that has been silent for too long.
  explicit Lease(const Path& folder);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  // Fails if another job has taken over. The second goes by the last heartbeat, and costs nothing.
  void check() const;
  void check_cheaply() const;

 private:
  void refuse_if_held(const Path& fresh_file) const;

  Path path_;
  std::string mine_;
  std::atomic<bool> lost_ = false;
  std::optional<Ticker> heartbeat_;
};

}  // namespace lockstep::io
