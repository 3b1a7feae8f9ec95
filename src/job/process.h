#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "io/file.h"

namespace lockstep {

using Words = std::vector<std::string>;

// A child process. It is killed if it outlives this object.
class Process {
 public:
  enum class Streams {
    kPipeErrors,  // The caller reads its standard error. Its output is the caller's own.
    kPipeAll,     // The caller reads both.
    kPipeInput,   // The caller writes its input, and its output is dropped.
  };

  // Outside Slurm it runs in a session of its own, so that Ctrl-C reaches only the caller. A
  // program that cannot be started ends at once with status 127, as in a shell.
  Process(const Words& words, Streams streams);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  pid_t id() const { return id_; }
  std::optional<int> status();  // Once it has ended. A signal gives 128 plus its number.
  // Waits up to so long for some output. Gives nothing at the end of it.
  std::optional<std::string> read(double seconds) const;
  void write(std::string_view text) const;  // It never blocks, and never fails aloud.
  // Sends SIGTERM, and after a few seconds SIGKILL.
  void end();

  struct Children {
    int live = 0;
    int dead = 0;
  };
  Children children() const;

 private:
  pid_t id_ = -1;
  std::optional<int> status_;
  std::unique_ptr<io::Descriptor> pipe_;
};

struct Answer {
  int status;
  std::string text;
};

// Runs all commands at once. One that takes longer than `seconds` is ended, and fails.
std::vector<Answer> ask_all(const std::vector<Words>& commands, double seconds);
inline Answer ask(const Words& command, double seconds) {
  return ask_all({command}, seconds).front();
}

void sleep_seconds(double seconds);
std::string environment(const char* name, const std::string& fallback = "");

}  // namespace lockstep
