#pragma once

#include <optional>

#include "io/file.h"

namespace lockstep {

// Scalars for TensorBoard. Each start of a run writes a file of its own, which supersedes what
// earlier ones have beyond the step that it starts from.
class TensorBoardLog {
 public:
  TensorBoardLog(io::Path folder, Index steps_done)
      : folder_(std::move(folder)), steps_done_(steps_done) {}

  void add(Index step, const std::string& tag, double value);
  void flush();

 private:
  void add_event(Index step, const std::string& what);

  io::Path folder_;
  Index steps_done_;
  std::string pending_;
  io::Path path_;
  std::optional<io::Descriptor> file_;
};

}  // namespace lockstep
