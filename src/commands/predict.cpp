#include "io/predictions.h"
#include "src/commands/command.h"
#include "src/infer/scoring.h"

namespace lockstep {

ExitStatus run_predict(Job& job, CommandLine& flags) {
  // In bf16 a probability would have two digits, and depend on the hardware.
  ScoringSettings settings{.computes_in_fp32 = true};
  io::Path out;
  flags.add(
      "out", cli::path(out), "",
      "A .csv, .tsv, .npy or .h5 file. Default: without mpirun or srun, CSV on standard output.");
  flags.add("keep-columns", cli::list(settings.kept_columns, "COLUMNS"), "",
            "Copy these columns of a table, such as an id, before each prediction.");
  add_scoring_flags(flags, settings);
  flags.parse(
      "lockstep predict CHECKPOINT --data FILE [--out FILE] [FLAGS]\n\n"
      "Gives each sample's class and probabilities, or its values, in the order of the "
      "input.\nThe number of ranks changes no bit.",
      "  lockstep predict runs/houses/best.h5 --data new.csv --out prices.csv\n"
      "  mpirun -np 4 lockstep predict cnn-int8.h5 --data scans.h5:/images --out classes.h5\n");

  run_on_leader(job, [&] {
    if (out.empty() && Job::is_under_launcher())
      refuse(
          "--out is needed under mpirun or srun, which would lose standard output on a full disk "
          "without a word.");
    if (settings.reading.tables.missing == Missing::kDrop)
      refuse("--missing drop would put predictions out of step with the rows. Use --missing fill.");
    if (!settings.kept_columns.empty() && !io::has_room_for_text(out))
      refuse("--keep-columns: a .npy file holds only numbers. Use .csv, .tsv or .h5.");
  });
  const Scoring scoring(job, flags, settings, false);
  predict(job, scoring, settings, out);
  if (!out.empty())
    say(job,
        fmt::format("wrote {} to {}", count_of(scoring.data->size(), "prediction"), out.string()));
  return ExitStatus::kDone;
}

}  // namespace lockstep
