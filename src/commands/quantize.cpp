#include "src/infer/int8/quantize.h"
#include "io/output_guard.h"
#include "src/commands/command.h"

namespace lockstep {

ExitStatus run_quantize(Job& job, CommandLine& flags) {
  static constexpr std::array<Named<bool>, 2> kMethods{{{"range", false}, {"entropy", true}}};
  ScoringSettings settings;
  io::Path out;
  bool by_entropy = false;
  Index samples = 0;
  flags.add("out", cli::path(out), "", "The int8 checkpoint to write.");
  flags.add("calibrate", cli::choice(by_entropy, kMethods), "range",
            "Cover every value that a layer got, or cut off rare large ones.");
  flags.add("samples", cli::whole(samples, 1), "2048", "How many of the samples to calibrate on.");
  add_scoring_flags(flags, settings);
  flags.parse(
      "lockstep quantize CHECKPOINT --data FILE --out FILE [FLAGS]\n\n"
      "Turns dense and convolution layers to int8, for eval and predict on a CPU. The "
      "samples\nneed no labels.",
      "  lockstep quantize runs/cnn/best.h5 --data images.npy --out cnn-int8.h5\n");

  run_on_leader(job, [&] {
    io::check_output("--out", out, io::OutputKind::checkpoint("an int8 checkpoint", "int8"),
                     {settings.checkpoint, settings.files.inputs});
  });
  const Scoring scoring(job, flags, settings, false);
  run_on_leader(job, [&] { quantize(scoring, samples, by_entropy, out); });
  return ExitStatus::kDone;
}

}  // namespace lockstep
