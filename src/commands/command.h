#pragma once

#include "src/job/flags.h"
#include "src/job/job.h"

namespace lockstep {

// A subcommand. Its flags fill its own members.
class Command {
 public:
  virtual ~Command() = default;

  virtual void add_flags(cli::Flags& flags) = 0;
  // What --help prints before the flags and after them.
  virtual std::string_view usage() const = 0;
  virtual std::string_view examples() const = 0;

  // Every rank calls it, after the flags are parsed.
  virtual ExitStatus run(Job& job, const cli::Flags& flags) = 0;
};

std::unique_ptr<Command> make_bench_command();
std::unique_ptr<Command> make_eval_command();
std::unique_ptr<Command> make_generate_command();
std::unique_ptr<Command> make_import_command();
std::unique_ptr<Command> make_inspect_command();
std::unique_ptr<Command> make_predict_command();
std::unique_ptr<Command> make_quantize_command();

std::unique_ptr<Command> make_report_command();
std::unique_ptr<Command> make_selftest_command();
std::unique_ptr<Command> make_train_command();

// Runs the subcommand that the first argument names.
ExitStatus run_command(Job& job, cli::Arguments arguments);

}  // namespace lockstep
