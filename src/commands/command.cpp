#include "src/commands/command.h"

#include "io/misplaced.h"
#include "src/job/version.h"

namespace lockstep {
namespace {

struct HelpText {
  std::string text;
};

struct Entry {
  std::string_view name;
  Command* value;
  std::string_view purpose;
};

constexpr std::array kCommands{
    Entry{"train", run_train, "Train a model, or resume a run."},
    Entry{"supervise", run_supervise, "Launch a run on a cluster, and restart it after a loss."},
    Entry{"replay", run_replay, "Rebuild the model of a run across sites from its store."},
    Entry{"eval", run_eval, "Score a checkpoint on labelled samples."},
    Entry{"predict", run_predict, "Give classes or values for new samples."},
    Entry{"generate", run_generate, "Write text with a language model."},
    Entry{"chat", run_chat, "Talk with a language model."},
    Entry{"inspect", run_inspect, "Verify a checkpoint and describe it."},
    Entry{"import", run_import, "Turn a Hugging Face or Keras model into a checkpoint."},
    Entry{"export", run_export,
          "Write a model for transformers or PEFT, or as ONNX or safetensors."},
    Entry{"tokenize", run_tokenize, "Turn a large corpus into token ids."},
    Entry{"quantize", run_quantize, "Turn a checkpoint into a small int8 one."},
    Entry{"report", run_report, "Write an HTML page on one or more runs."},
    Entry{"selftest", run_selftest, "Check the devices and links of a cluster."},
    Entry{"bench", run_bench, "Time the allreduces, and recommend flags."},
};

std::string overview() {
  std::string text =
      "Lockstep trains a neural network on one rank or many, and gives the same bits every "
      "time.\n\n"
      "Usage: [mpirun -np N] lockstep COMMAND [FLAGS]\n\nCommands:\n";
  for (const Entry& entry : kCommands)
    text += fmt::format("  {:<11}{}\n", entry.name, entry.purpose);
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

void check_not_misplaced(std::string_view flag, const cli::Value& value) {
  if (value.is_store || value.takes_safetensors) return;
  if (value.takes_model_folder && io::is_huggingface_folder(value.show())) return;
  if (value.takes_pictures && io::holds_pictures(value.show())) return;
  if (const std::string what = io::describe_misplaced(value.show()); !what.empty())
    refuse("{}{}", flag, what);
}

ExitStatus answer(const Job& job, const std::string& text) {
  if (job.is_leader()) print_out("{}", text);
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
  Command* command =
      get_and_share_errors(job, [&] { return value_in(kCommands, arguments.front()); });
  CommandLine flags(job, arguments);
  try {
    return command(job, flags);
  } catch (const HelpText& help) {
    return answer(job, help.text);
  }
}

std::vector<std::string> CommandLine::take_command() {
  size_t end = 1;
  while (end < arguments_.size() && arguments_[end].starts_with('-')) {
    const auto takes_value = [&](const cli::Flag& flag) {
      return "--" + flag.name == arguments_[end] && !flag.value.placeholder.empty();
    };
    end += arguments_[end] == "--config" || std::ranges::any_of(all(), takes_value) ? 2 : 1;
  }
  end = std::min(end, arguments_.size());
  const cli::Arguments command = std::exchange(arguments_, arguments_.first(end)).subspan(end);
  return {command.begin(), command.end()};
}

void CommandLine::parse(std::string_view usage, std::string_view examples) {
  if (std::ranges::any_of(arguments_,
                          [](const std::string& word) { return word == "--help" || word == "-h"; }))
    throw HelpText{fmt::format("Usage: {}\n{}\nExamples:\n{}", usage, help(), examples)};
  run_and_share_errors(job_, [&] {
    Flags::parse(arguments_.subspan(1));
    if (operand() && operand()->is_path) check_not_misplaced("", *operand());
    for (const cli::Flag& flag : all()) {
      const bool is_input = flag.value.is_path && flag.name != "out" && flag.name != "trace";
      if (flag.given() &&
          (is_input || (flag.name == "model" && flag.value.show().find('(') == std::string::npos)))
        check_not_misplaced(fmt::format("--{}: ", flag.name), flag.value);
    }
  });
  std::map<std::string, std::string> shared{{"the build", build_digest()},
                                            {"the command", arguments_.front()}};
  for (const cli::Flag& flag : all()) {
    // Files may lie anywhere, and are compared by their contents.
    if (flag.name != "threads")
      shared["--" + flag.name] =
          flag.value.is_path ? (flag.given() ? "set" : "") : flag.value.show();
  }
  check_same(job_, shared);
}

}  // namespace lockstep
