#pragma once

#include "src/job/flags.h"
#include "src/job/shared_errors.h"

namespace lockstep {

// The arguments of a subcommand, which binds its flags to variables and then calls `parse`.
class CommandLine : public cli::Flags {
 public:
  CommandLine(const Job& job, cli::Arguments arguments) : job_(job), arguments_(arguments) {}

  // Refuses flags that differ between ranks. With --help, it prints the two texts around the list
  // of flags and does not return.
  void parse(std::string_view usage, std::string_view examples);
  // Before that: takes off the arguments from the first that is no flag and no flag's value.
  std::vector<std::string> take_command();

 private:
  const Job& job_;
  cli::Arguments arguments_;  // The first is the subcommand's name.
};

// Every rank calls the same subcommand.
using Command = ExitStatus(Job& job, CommandLine& flags);
Command run_bench, run_chat, run_eval, run_export, run_generate, run_import, run_inspect,
    run_predict, run_quantize, run_replay, run_report, run_selftest, run_supervise, run_tokenize,
    run_train;

// Runs the subcommand that the first argument names.
ExitStatus run_command(Job& job, cli::Arguments arguments);

}  // namespace lockstep
