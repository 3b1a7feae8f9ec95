#include "src/checkpoint/go_back.h"

#include "src/checkpoint/open.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kJournal = ".going-back";
constexpr const char* kOpenJournal = ".going-back.tmp";
constexpr const char* kAbandonedEntry = "abandoned";  // In the journal: the name of that subfolder.

std::string abandoned_name() {
  const char* job = io::job_id();
  return job == nullptr ? "abandoned"
                        : fmt::format("abandoned-by-job-{}", std::strtoll(job, nullptr, 10));
}

std::optional<io::Path> abandoned_folder_in(const io::Path& journal) {
  const std::string name = io::start_of(journal / kAbandonedEntry, 100);
  if (!name.starts_with("abandoned") || name.find('/') != std::string::npos) return {};
  return journal.parent_path() / name;
}

std::optional<io::Checkpoint> best_until(const TrainState& state, const io::Path& from,
                                         const io::Path& out) {
  const io::Path source = io::folder_of_parts(from);
  const std::string numbered = numbered_name(state.best_step);
  for (const io::Path& path :
       {from, source / kBest, source / numbered, out / kBest, out / numbered}) {
    try {
      io::Checkpoint checkpoint = open_checkpoint(path);
      const TrainState then = SavedRun::read_from(checkpoint).state;
      if (then.step == state.best_step && then.best_loss == state.best_loss) return checkpoint;
    } catch (const Error&) {  // It is missing or damaged, and another may serve.
    }
  }
  return {};
}

// Each step may be repeated.
void apply_journal(const RunFolder& folder) {
  const io::Path journal = folder / kJournal;
  folder.lease().check();
  const std::optional<io::Path> abandoned = abandoned_folder_in(journal);
  if (abandoned && exists(journal / kLatest)) {
    for (const std::string& name : files_in(*abandoned)) {
      if (step_in_name(name) || name == kBest || name == "summary.json") fs::remove(folder / name);
    }
    fs::rename(journal / kLatest, folder / kLatest);
  }
  for (const char* name : {kBest, "metrics.jsonl", "starts.json"}) {
    if (exists(journal / name)) fs::rename(journal / name, folder / name);
  }
  fs::remove_all(journal);
}

struct Journal {
  std::string abandoned = abandoned_name();
  FileNames abandoned_checkpoints;
  FileNames abandoned_parts;
  FileNames adopted_parts;
  bool lacks_best = false;
};

Journal open_journal(RunFolder& folder, const io::Path& from, const TrainState& state) {
  Journal plan;
  for (int number = 2; exists(folder / plan.abandoned); ++number)
    plan.abandoned = fmt::format("{}-{}", abandoned_name(), number);
  const io::Path journal = folder / kOpenJournal;
  fs::remove_all(journal);
  io::make_folder(journal);
  io::replace_file(journal / kAbandonedEntry, plan.abandoned, folder.holds_lease());
  folder.duplicate(journal / kLatest, from);
  plan.adopted_parts = parts_listed_in(open_checkpoint(from, io::ReadMode::kIndex));
  if (const auto best =
          state.best_step > 0 ? best_until(state, from, folder.path()) : std::nullopt) {
    folder.duplicate(journal / kBest, best->name);
    plan.adopted_parts.merge(parts_listed_in(*best));
  } else {
    folder.duplicate(journal / kBest, from);
    plan.lacks_best = state.best_step > 0;
  }
  // A checkpoint from elsewhere has a history of its own, of which nothing here is known to be
  // part.
  const io::Path source = io::folder_of_parts(from);
  const bool is_from_here = fs::equivalent(source.empty() ? "." : source, folder.path());
  for (const char* name : {"metrics.jsonl", "starts.json"}) {
    if (!is_from_here && exists(source / kLatest) && exists(source / name))
      io::replace_with_copy(journal / name, source / name);
  }
  for (const std::string& name : files_in(folder.path())) {
    const std::optional<Index> step = step_in_name(name);
    if (step ? is_from_here && *step <= state.step : name != kLatest && name != kBest) continue;
    plan.abandoned_checkpoints.insert(name);
    plan.abandoned_parts.merge(FileNames(folder.parts_of(name)));
  }
  return plan;
}

}  // namespace

std::vector<std::string> go_back(const Job& job, RunFolder* folder, const PartStore& parts,
                                 const io::Path& from, const TrainState& state) {
  Journal plan;
  run_on_leader(job, [&] { plan = open_journal(*folder, from, state); });
  job.broadcast(plan.abandoned);
  const io::Path abandoned = parts.folder() / plan.abandoned;
  parts.copy(plan.abandoned_parts, parts.folder(), abandoned);
  parts.copy(plan.adopted_parts, io::folder_of_parts(from), parts.folder());
  std::vector<std::string> notes{fmt::format("going back to step {}.", state.step)};
  run_on_leader(job, [&] {
    // Even if it stays empty, it tells a requeued job that it has gone back.
    if (!plan.abandoned_checkpoints.empty() || io::job_id() != nullptr) io::make_folder(abandoned);
    for (const std::string& name : plan.abandoned_checkpoints)
      io::replace_with_link(abandoned / name, *folder / name);
    for (const char* name : {"metrics.jsonl", "starts.json", "summary.json"}) {
      if (!exists(*folder / name)) continue;
      io::make_folder(abandoned);
      io::replace_with_copy(abandoned / name, *folder / name);
    }
    folder->lease().check();
    fs::rename(*folder / kOpenJournal, *folder / kJournal);
    apply_journal(*folder);
    folder->scan();
    if (!files_in(abandoned).empty())
      notes.front() += fmt::format(" What came later is kept in {}.", abandoned.string());
  });
  if (plan.lacks_best)
    notes.push_back(
        fmt::format("the checkpoint of step {}, the best until then, was not kept. Until the next "
                    "better validation, {} has step {}.",
                    state.best_step, kBest, state.step));
  return notes;
}

std::vector<std::string> repair_best(RunFolder& folder, const std::string& resumed,
                                     const TrainState& state) {
  const io::Path best = folder / kBest;
  if (exists(best) && io::checkpoint_kind(best) != "training")
    io::replace_with_link(best.string() + ".damaged", best, folder.holds_lease());
  if (state.stands_as_best()) return {};
  std::optional<std::string> source;
  std::string complaint;
  for (const std::string& name : {std::string(kBest), numbered_name(state.best_step)}) {
    try {
      open_checkpoint(folder / name, io::ReadMode::kModel);
      source = name;
      break;
    } catch (const Error& error) {  // The next may serve.
      if (name == kBest) complaint = error.what();
    }
  }
  if (source == kBest) return {};
  std::vector<std::string> notes{fmt::format(
      "{} was missing or damaged, and is now a copy of {}{}.", kBest, source.value_or(resumed),
      source ? "" : fmt::format(", since step {} was not kept", state.best_step))};
  // A part may only be late, as in a copy that has not finished. This name keeps the others.
  if (!source && exists(best) && io::checkpoint_kind(best) == "training") {
    const std::string kept = fmt::format("best-damaged-{}.h5", state.best_step);
    folder.copy_as(kept, kBest);
    notes.push_back(fmt::format("{} It is kept as {}.", complaint, kept));
  }
  folder.copy_as(kBest, source.value_or(resumed));
  return notes;
}

io::Path run_folder_of(const io::Path& checkpoint) {
  const io::Path folder = checkpoint.has_parent_path() ? checkpoint.parent_path() : ".";
  std::error_code ignored;
  const io::Path real = fs::weakly_canonical(folder, ignored);
  const bool is_abandoned = real.filename().string().starts_with("abandoned") &&
                            exists(real.parent_path() / kLatest, ignored);
  return is_abandoned ? real.parent_path() : folder;
}

bool recover_going_back(const RunFolder& folder) {
  if (exists(folder / kJournal)) apply_journal(folder);
  const io::Path journal = folder / kOpenJournal;
  if (!exists(journal)) return false;
  // That subfolder has only links to files which the run still has.
  if (const std::optional<io::Path> abandoned = abandoned_folder_in(journal))
    fs::remove_all(*abandoned);
  fs::remove(journal / kAbandonedEntry);
  // In a new branch, the journal is all that shows whose parts these are.
  if (exists(folder / kLatest)) fs::remove_all(journal);
  return true;
}

bool has_gone_back(const RunFolder& folder) {
  const bool is_restarted =
      std::getenv("SLURM_RESTART_COUNT") != nullptr || std::getenv("LOCKSTEP_RESTARTS") != nullptr;
  return is_restarted && exists(folder / abandoned_name());
}

}  // namespace lockstep
