#include "src/infer/generate.h"
#include "io/predictions.h"
#include "src/commands/command.h"
#include "src/job/hardware.h"

namespace lockstep {

ExitStatus run_generate(Job& job, CommandLine& flags) {
  io::Path path;
  std::string prompt;
  Index length = 0;
  io::Path logits;
  Sampling sampling;
  HardwareSettings hardware;
  flags.operand(cli::path(path, "CHECKPOINT"));
  flags.add("prompt", cli::text(prompt, "TEXT"), "",
            "The text to go on from. For a model of ids, their numbers.");
  flags.add("length", cli::whole(length, 0, Index{1} << 30), "100",
            "How many tokens to add, unless the end-of-text token comes first.");
  flags.add("logits", cli::path(logits), "",
            "Write the scores that each token was drawn from to this .npy file.");
  sampling.add_flags(flags);
  add_hardware_flags(flags, hardware);
  flags.parse(
      "lockstep generate CHECKPOINT [FLAGS]\n\nWrites text with a language model.",
      "  lockstep generate runs/lstm/best.h5 --prompt \"in the beginning\" --temperature 0.8 "
      "--top-k 40\n");

  const Hardware opened = open_hardware(job, hardware);
  run_on_leader(job, [&] {
    if (!logits.empty()) {
      if (logits.extension() != ".npy") refuse("--logits: its name must end in .npy.");
      io::check_output("--logits", logits, io::predictions_kind(), {path});
    }
    Generator generator(job, path, sampling, flags);
    generate(generator, *opened.device, prompt, length, logits);
  });
  return ExitStatus::kDone;
}

}  // namespace lockstep
