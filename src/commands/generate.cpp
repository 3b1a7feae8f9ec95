#include "src/infer/generate.h"
#include "src/commands/command.h"
#include "src/job/hardware.h"

namespace lockstep {

ExitStatus run_generate(Job& job, CommandLine& flags) {
  io::Path path;
  GenerateSettings settings;
  HardwareSettings hardware;
  flags.operand(cli::path(path, "CHECKPOINT"));
  flags.add("prompt", cli::text(settings.prompt, "TEXT"), "",
            "The text to go on from. For a model of ids, their numbers.");
  flags.add("length", cli::whole(settings.length, 0, Index{1} << 30), "100",
            "How many tokens to add, unless the end-of-text token comes first.");
  flags.add("temperature", cli::number(settings.sampling.temperature, cli::kNotNegative), "1",
            "Below 1 favours likely tokens; 0 takes the likeliest.");
  flags.add("top-k", cli::whole(settings.sampling.top_k, 1), "",
            "Draw only from the N likeliest tokens.");
  flags.add(
      "top-p", cli::number(settings.sampling.top_p, {.high = 1, .takes_low = false}), "1",
      "Then draw only from the fewest likeliest tokens that hold this share of the probability.");
  flags.add("seed", cli::whole(settings.seed, 0, std::numeric_limits<Index>::max()), "0",
            "The same seed gives the same text.");
  flags.add("logits", cli::path(settings.logits), "",
            "Write the scores that each token was drawn from to this .npy file.");
  add_hardware_flags(flags, hardware);
  flags.parse(
      "lockstep generate CHECKPOINT [FLAGS]\n\nWrites text with a language model.",
      "  lockstep generate runs/lstm/best.h5 --prompt \"in the beginning\" --temperature 0.8 "
      "--top-k 40\n");

  const Hardware opened = open_hardware(job, hardware);
  run_on_leader(job, [&] { generate(path, settings, *opened.device); });
  return ExitStatus::kDone;
}

}  // namespace lockstep
