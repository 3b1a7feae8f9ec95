#include "src/commands/command.h"

#include "src/job/together.h"
#include "src/job/version.h"

namespace lockstep {
namespace {

struct Entry {
  std::string_view name;
  std::unique_ptr<Command> (*value)();
  std::string_view purpose;
};

constexpr std::array kCommands{
    Entry{"train", make_train_command, "Train a model, or resume a run."},
    Entry{"eval", make_eval_command, "Score a checkpoint on labelled samples."},
    Entry{"predict", make_predict_command, "Give classes or values for new samples."},
    Entry{"generate", make_generate_command, "Write text with a language model."},
    Entry{"inspect", make_inspect_command, "Verify a checkpoint and describe it."},
    Entry{"import", make_import_command, "Turn a Keras model into a checkpoint."},
    Entry{"quantize", make_quantize_command, "Turn a checkpoint into a small int8 one."},
    Entry{"report", make_report_command, "Write an HTML page on one or more runs."},
    Entry{"selftest", make_selftest_command, "Check the devices and links of a cluster."},
    Entry{"bench", make_bench_command, "Time the allreduces, and recommend flags."},
};

std::string overview() {
  std::string text =
      "Lockstep trains a neural network on one rank or many, and gives the same bits every "
      "time.\n\n"
      "Usage: [mpirun -np N] lockstep COMMAND [FLAGS]\n\nCommands:\n";
  for (const Entry& entry : kCommands)
    text += fmt::format("  {:<10}{}\n", entry.name, entry.purpose);
  return text +
         "\nExamples:\n"
         "  mpirun -np 2 lockstep train --config examples/mlp.ini --out runs/mlp\n"
         "  lockstep inspect runs/mlp/latest.h5\n"
         "  lockstep train --help\n"
         "  lockstep --version\n\n"
         "Exit status: 0 done, 1 failed while running, 2 bad flags or input, 75 stopped with a "
         "checkpoint.\n";
}

bool asks_for_help(const std::string& argument) {
  return argument == "--help" || argument == "-h" || argument == "help";
}

ExitStatus answer(const Job& job, const std::string& text) {
  if (job.is_leader()) fmt::print("{}", text);
  return ExitStatus::kDone;
}

}  // namespace

ExitStatus run_command(Job& job, cli::Arguments arguments) {
  if (arguments.empty()) {
    say(job, overview());
    throw SharedError(ExitStatus::kBadInput, "a command is needed.");
  }
  if (arguments.front() == "--version")
    return answer(job, fmt::format("lockstep {} (build {})\n", version(), build_digest()));
  if (asks_for_help(arguments.front())) return answer(job, overview());

  std::unique_ptr<Command> command;
  cli::Flags flags;
  together(job, [&] {
    command = value_in(kCommands, arguments.front())();
    command->add_flags(flags);
  });
  if (std::any_of(arguments.begin(), arguments.end(), [](const std::string& argument) {
        return argument.starts_with('-') && asks_for_help(argument);
      })) {
    return answer(job, fmt::format("Usage: {}\n{}\nExamples:\n{}", command->usage(), flags.help(),
                                   command->examples()));
  }
  together(job, [&] { flags.parse(arguments.subspan(1)); });
  std::map<std::string, std::string> shared{{"the build", build_digest()},
                                            {"the command", arguments.front()}};
  for (const cli::Flag& flag : flags.all()) {
    // Files may lie anywhere, and are compared by their contents.
    if (flag.name != "threads")
      shared["--" + flag.name] = flag.value.is_path ? (flag.given ? "set" : "") : flag.value.show();
  }
  check_same(job, shared);
  return command->run(job, flags);
}

}  // namespace lockstep
