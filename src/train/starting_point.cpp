#include "src/train/starting_point.h"

#include "io/output_guard.h"
#include "src/checkpoint/go_back.h"
#include "src/checkpoint/open.h"
#include "src/checkpoint/restore.h"
#include "src/job/shared_errors.h"
#include "src/monitor/summary.h"
#include "src/monitor/trace_report.h"
#include "src/train/resume.h"

namespace lockstep {
namespace {

// Returns whether a start of this run was killed before its first checkpoint. Refuses a folder that
// shows any other sign of a run, or that has files of the user's under our names.
bool check_has_no_run(const RunFolder& folder) {
  if (exists(folder / kBest))
    refuse("{} holds {} but no checkpoint to resume from. Copy it to {}, or choose another --out.",
           folder.path().string(), kBest, kLatest);
  io::check_replaceable("--out", folder / "summary.json",
                        io::OutputKind::starting_with("a summary", "{\n  \"status\": "));
  io::check_replaceable(
      "--out", folder / "starts.json",
      io::OutputKind::starting_with("a list of starts", "[\n {\n  \"first_step\": "));
  Json summary = read_summary(folder.path());
  const Json status = summary["status"];
  const bool was_cut_short = status == "running" || status == "failed" || status == "cancelled" ||
                             (status == "stopped" && summary["weights_digest"].is_null());
  for (const std::string name : {"starts.json", "summary.json", "metrics.jsonl"}) {
    if (io::start_of(folder / name, 1).empty() || (was_cut_short && name != "starts.json"))
      continue;
    refuse(
        "{} holds the {} of a run, but none of its checkpoints. Put them back, or to start anew, "
        "empty the folder or choose another --out.",
        folder.path().string(), name);
  }
  return was_cut_short && exists(folder / "metrics.jsonl");
}

// The folders of other ranks may lie on other file systems.
void check_no_rank_has_a_run(const Job& job, const io::Path& folder, bool expects_parts) {
  job.broadcast(expects_parts);
  run_and_share_errors(job, [&] {
    for (const std::string kind : {"", "parts", "workers"}) {
      for (const std::string& name : files_in(folder / kind)) {
        const bool is_part =
            (name.starts_with("step-") || name.starts_with("frozen-")) && name.ends_with(".h5");
        if (kind.empty() ? name != kLatest && !step_in_name(name) : expects_parts || !is_part)
          continue;
        refuse(
            "{} belongs to a run, but {} finds no checkpoint in its --out. Start rank 0 where the "
            "run's checkpoints are, or to start anew, empty the folder or choose another --out.",
            (folder / kind / name).string(), rank_name(job, 0));
      }
    }
  });
}

// Returns whether the leader had a checkpoint to share.
bool share_from_leader(const Job& job, const std::optional<io::Checkpoint>& checkpoint,
                       StartingPoint& start) {
  bool has_one = checkpoint.has_value();
  job.broadcast(has_one);
  if (!has_one) return false;
  start.checkpoint = checkpoint.value_or(io::Checkpoint());
  share_checkpoint(job, start.checkpoint);
  run_and_share_errors(job, [&] { start.saved = SavedRun::read_from(start.checkpoint); });
  return true;
}

// Takes the first whole checkpoint from the front of the list. The run will come to write the names
// of damaged ones again, so those are kept under another.
std::optional<io::Checkpoint> take_whole(std::vector<io::Path>& paths, bool is_needed,
                                         Notes& notes) {
  std::vector<std::pair<io::Path, std::string>> damaged;
  while (!paths.empty()) {
    const io::Path path = paths.front();
    paths.erase(paths.begin());
    try {
      io::Checkpoint checkpoint = open_checkpoint(path);
      SavedRun::read_from(checkpoint);
      for (const auto& [file, complaint] : damaged) {
        if (exists(file)) io::replace_with_copy(file.string() + ".damaged", file);
        notes.push_back(
            fmt::format("{} It is kept as {}.damaged.", complaint, file.filename().string()));
      }
      return checkpoint;
    } catch (const io::NewerFormat&) {
      throw;
    } catch (const Error& error) {
      damaged.emplace_back(path, error.what());
    }
  }
  if (is_needed && !damaged.empty())
    refuse("{} There is no whole checkpoint to resume from. To start anew, choose another --out.",
           damaged.front().second);
  return {};
}

// If a worker's part is lost, an earlier checkpoint still gives the same bits. If a whole site's
// are lost, none does, and then the newest is best.
void resume_newest(const Job& job, std::vector<io::Path> paths, StartingPoint& start,
                   Notes& notes) {
  constexpr int kMostTries = 4;
  std::optional<io::Checkpoint> newest;
  for (int tries = 0; tries < kMostTries; ++tries) {
    std::optional<io::Checkpoint> next;
    run_on_leader(job, [&] { next = take_whole(paths, tries == 0, notes); });
    if (!share_from_leader(job, next, start)) break;
    const std::string lost =
        start.parts->locate(start.saved.value().worker_parts, start.parts->folder());
    if (lost.empty()) {
      if (tries > 0)
        notes.push_back(
            fmt::format("the newest checkpoint is not whole, so an earlier one is taken. {}",
                        std::exchange(start.lost_part, "")));
      return;
    }
    if (tries > 0) continue;
    newest = next;
    start.lost_part = lost;
  }
  if (share_from_leader(job, newest, start))
    start.parts->locate(start.saved.value().worker_parts, start.parts->folder());
}

void open_run(const Job& job, const TrainSettings& settings, StartingPoint& start, Notes& notes) {
  const OutputSettings& output = settings.output;
  std::vector<io::Path> paths;
  std::optional<io::Checkpoint> from;
  bool was_begun = false;
  run_on_leader(job, [&] {
    start.folder = std::make_unique<RunFolder>(output.folder, output.keep, output.part_bytes());
    if (!output.trace.empty())
      io::check_output("--trace", output.trace,
                       io::OutputKind::starting_with("a trace", kTraceStart));
    was_begun = recover_going_back(*start.folder);
    start.folder->scan();
    paths = start.folder->checkpoints();
    if (paths.empty() && check_has_no_run(*start.folder)) {
      was_begun = true;
      notes.emplace_back(
          "the last start ended before its first checkpoint, so this one begins anew.");
    }
    if (settings.from.empty()) return;
    if (has_gone_back(*start.folder))
      return void(
          notes.emplace_back("this job went back to --from before it was requeued, and now goes on "
                             "from where it was."));
    from = open_checkpoint(settings.from);
    const SavedRun earlier = SavedRun::read_from(*from);
    std::vector<io::Path> own = paths;
    const std::optional<io::Checkpoint> newest = take_whole(own, true, notes);
    if (newest && !unchanged(earlier, SavedRun::read_from(*newest), {"model", "seed"}))
      refuse("--from: {} is not a checkpoint of the run in {}. Choose another --out.", from->name,
             output.folder.string());
  });
  bool is_new = paths.empty();
  job.broadcast(is_new);
  if (is_new) check_no_rank_has_a_run(job, output.folder, was_begun);
  start.parts = std::make_unique<PartStore>(job, output.folder);
  start.goes_back = share_from_leader(job, from, start);
  if (!start.goes_back) return resume_newest(job, std::move(paths), start, notes);
  start.lost_part =
      start.parts->locate(start.saved.value().worker_parts, io::folder_of_parts(settings.from));
}

// A dry run only looks, so it may do so while the run goes on.
void look_at_run(const Job& job, const TrainSettings& settings, StartingPoint& start) {
  std::optional<io::Checkpoint> checkpoint;
  run_on_leader(job, [&] {
    const io::Path latest = settings.output.folder / kLatest;
    if (!settings.from.empty()) {
      checkpoint = open_checkpoint(settings.from);
    } else if (!settings.output.folder.empty() && exists(latest)) {
      checkpoint = open_checkpoint(latest);
    }
  });
  share_from_leader(job, checkpoint, start);
}

}  // namespace

StartingPoint find_starting_point(const Job& job, const TrainSettings& settings, Notes& notes) {
  StartingPoint start;
  if (settings.dry_run) {
    look_at_run(job, settings, start);
  } else {
    open_run(job, settings, start, notes);
  }
  // A run that resumes needs the file no more, and only makes sure that it is not another.
  bool has_initial =
      !settings.init.empty() && (!start.saved || std::filesystem::exists(settings.init));
  job.broadcast(has_initial);
  if (!has_initial) return start;
  io::Checkpoint& initial = start.initial.emplace(open_shared_model(job, settings.init));
  run_and_share_errors(job, [&] { start.initial_model = SavedModel::read_from(initial); });
  run_on_leader(job, [&] { start.initial_digest = initial.weights_digest(); });
  job.broadcast(start.initial_digest);
  return start;
}

}  // namespace lockstep
