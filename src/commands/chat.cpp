#include "src/commands/command.h"
#include "src/infer/generate.h"
#include "src/job/hardware.h"

namespace lockstep {

ExitStatus run_chat(Job& job, CommandLine& flags) {
  io::Path path;
  ChatSettings settings;
  Sampling sampling;
  HardwareSettings hardware;
  flags.operand(cli::path(path, "CHECKPOINT"));
  flags.add("system", cli::text(settings.system, "TEXT"), "",
            "The system's turn, which opens the chat.");
  flags.add("length", cli::whole(settings.length, 1, Index{1} << 20), "512",
            "The most tokens in an answer.");
  flags.add("context", cli::whole(settings.context, 2, Index{1} << 20), "4096",
            "The most tokens to remember, if the model has as many positions.");
  sampling.add_flags(flags);
  add_hardware_flags(flags, hardware);
  flags.parse(
      "lockstep chat CHECKPOINT [FLAGS]\n\nAnswers each line of standard input, through the "
      "model's chat template.",
      "  lockstep chat runs/tuned/best.h5 --system \"Answer briefly.\"\n");

  const Hardware opened = open_hardware(job, hardware);
  run_on_leader(job, [&] {
    Generator generator(job, path, sampling, flags);
    chat(job, generator, *opened.device, settings);
  });
  return ExitStatus::kDone;
}

}  // namespace lockstep
