#include "src/train/replay.h"
#include "src/commands/command.h"
#include "src/train/flags.h"

namespace lockstep {

ExitStatus run_replay(Job& job, CommandLine& flags) {
  ReplaySettings settings;
  flags.operand(store_name(settings.store));
  flags.add("out", cli::path(settings.out), "",
            "The checkpoint to write, or a file whose name ends in .safetensors.");
  cli::Value init = cli::path(settings.init);
  init.takes_safetensors = true;
  flags.add("init", init, "",
            "The weights that the run began with, unless they came from its seed.");
  flags.add("rounds", cli::whole(settings.rounds, 1), "",
            "Stop after so many rounds. Default: take all that there are.");
  flags.add("threads", cli::whole(settings.threads, 1, 1024), "", "Default: one for each core.");
  flags.parse(
      "lockstep replay STORE --out FILE [FLAGS]\n\n"
      "Rebuilds the shared weights of a run across sites, and checks the digest of each round.\n"
      "It only reads the store, and the run may still go on.",
      "  lockstep replay s3://lab/run7 --out model.h5\n"
      "  lockstep replay /shared/run8 --init first.safetensors --out last.safetensors\n");

  run_on_leader(job, [&] { replay(job, settings); });
  return ExitStatus::kDone;
}

}  // namespace lockstep
