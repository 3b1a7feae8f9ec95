#include "src/checkpoint/out_folder.h"

#include <charconv>

#include "io/output_guard.h"
#include "src/checkpoint/open.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "checkpoint-";
constexpr const char* kLatest = "latest.h5";
constexpr const char* kBest = "best.h5";

std::string numbered_name(Index step) { return fmt::format("{}{}.h5", kPrefix, step); }

bool is_there(const io::Path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool same_file(const io::Path& one, const io::Path& other) {
  std::error_code ignored;
  return fs::equivalent(one, other, ignored);
}

std::string abandoned_name() {
  const char* job = io::job_id();
  return job == nullptr ? "abandoned"
                        : fmt::format("abandoned-by-job-{}", std::strtoll(job, nullptr, 10));
}

// Nothing, if it is damaged.
std::optional<Index> step_of(const io::Path& checkpoint) {
  try {
    return SavedRun::read_from(open_checkpoint(checkpoint)).state.step;
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

OutFolder::OutFolder(io::Path folder, Index keep) : folder_(std::move(folder)), keep_(keep) {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) refuse("--out: cannot make the folder {}: {}.", folder_.string(), error.message());
  if (!io::can_write_in(folder_)) {
    refuse("--out: cannot write in {}: {}.", folder_.string(), last_system_error());
  }
  lease_ = std::make_unique<io::Lease>(folder_);
  remove_stale_files();
}

// What a job that was killed in a save has left. Only our own names are touched.
void OutFolder::remove_stale_files() const {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, ignored)) {
    const std::string name = entry.path().filename();
    for (const char* start :
         {".checkpoint-", ".latest.h5.", ".best.h5.", ".summary.json.", ".starts.json."}) {
      if (name.starts_with(start) && name.ends_with(".tmp")) fs::remove(entry.path(), ignored);
    }
  }
}

std::map<Index, io::Path> OutFolder::numbered() const {
  std::map<Index, io::Path> found;
  std::error_code error;
  const fs::directory_iterator entries(folder_, error);
  if (error) fail("cannot list {}/: {}.", folder_.string(), error.message());
  for (const fs::directory_entry& entry : entries) {
    const std::string name = entry.path().filename();
    Index step = 0;
    if (name.starts_with(kPrefix)) std::from_chars(&name[kPrefix.size()], &name[name.size()], step);
    if (name == numbered_name(step)) found[step] = entry.path();
  }
  return found;
}

std::optional<io::Checkpoint> OutFolder::newest(std::vector<std::string>& notes) const {
  // latest.h5 goes first, since a user may have copied an older checkpoint over it.
  std::vector<io::Path> candidates;
  if (is_there(*this / kLatest)) candidates.push_back(*this / kLatest);
  const std::map<Index, io::Path> all = numbered();
  for (auto entry = all.rbegin(); entry != all.rend(); ++entry) candidates.push_back(entry->second);
  if (candidates.empty() && is_there(*this / kBest)) {
    refuse("{} holds {} but no checkpoint to resume from. Copy it to {}, or choose another --out.",
           folder_.string(), kBest, kLatest);
  }

  std::vector<std::pair<io::Path, std::string>> damaged;
  for (const io::Path& path : candidates) {
    try {
      io::Checkpoint checkpoint = open_checkpoint(path);
      SavedRun::read_from(checkpoint);
      for (const auto& [file, complaint] : damaged) {
        // The run will come to write these names again.
        io::replace_with_copy(file.string() + ".damaged", file);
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
  if (damaged.empty()) {  // A new run must not take over files that merely have our names.
    io::check_replaceable("--out", *this / "summary.json",
                          io::OutputKind::starting_with("a summary", "{\n  \"status\": "));
    io::check_replaceable(
        "--out", *this / "starts.json",
        io::OutputKind::starting_with("a list of starts", "[\n {\n  \"first_step\": "));
    return std::nullopt;
  }
  refuse("{} There is no whole checkpoint to resume from. To start anew, choose another --out.",
         damaged.front().second);
}

void OutFolder::save(const io::Checkpoint& checkpoint, Index step, bool is_best) const {
  const io::Path path = *this / numbered_name(step);
  // One from before the run went back is ours to replace. Anything else is kept.
  if (is_there(path) && io::checkpoint_kind(path) != "training")
    io::replace_with_copy(path.string() + ".damaged", path);
  io::write_checkpoint(path, checkpoint, holds_lease_);
  publish(path, is_best);
  std::map<Index, io::Path> older = numbered();
  older.erase(older.lower_bound(step), older.end());
  for (; std::ssize(older) >= keep_; older.erase(older.begin())) {
    std::error_code ignored;  // A file too many harms nothing.
    if (io::checkpoint_kind(older.begin()->second) == "training")
      fs::remove(older.begin()->second, ignored);
  }
}

std::vector<Index> OutFolder::steps_kept_at(Index step) const {
  std::vector<Index> steps;
  const std::map<Index, io::Path> all = numbered();
  for (auto entry = all.rbegin(); entry != all.rend(); ++entry) {
    if (entry->first < step && std::ssize(steps) < std::max<Index>(1, keep_ - 1))
      steps.push_back(entry->first);
  }
  return steps;
}

void OutFolder::publish(const io::Path& checkpoint, bool is_best) const {
  for (const char* name : {kBest, kLatest}) {
    const io::Path path = *this / name;
    const bool is_stale = (name == kLatest || is_best) && !same_file(checkpoint, path);
    // Older folders may have hard links, which a copy over one name would all destroy.
    std::error_code error;
    const bool is_linked = fs::hard_link_count(path, error) > 1 && !error;
    if (is_stale || is_linked)
      io::replace_with_copy(path, is_stale ? checkpoint : path, holds_lease_);
  }
}

bool OutFolder::has_gone_back() const {
  return (std::getenv("SLURM_RESTART_COUNT") != nullptr ||
          std::getenv("LOCKSTEP_RESTARTS") != nullptr) &&
         is_there(*this / abandoned_name());
}

std::vector<std::string> OutFolder::go_back_to(const io::Path& checkpoint,
                                               const TrainState& state) const {
  io::Path attic = *this / abandoned_name();
  for (int number = 2; !fs::create_directory(attic); ++number)
    attic = *this / fmt::format("{}-{}", abandoned_name(), number);
  for (const char* name : {"metrics.jsonl", "starts.json", "summary.json", kLatest}) {
    if (is_there(*this / name)) io::replace_with_copy(attic / name, *this / name);
  }
  publish(checkpoint, false);  // From here on, a kill leaves a run that has gone back.
  fs::remove(*this / "summary.json");
  for (const auto& [step, path] : numbered()) {
    if (step > state.step) fs::rename(path, attic / path.filename());
  }
  std::vector<std::string> notes{fmt::format("going back to step {}.", state.step)};
  if (is_there(*this / kBest) && step_of(*this / kBest) != state.best_step)
    fs::rename(*this / kBest, attic / kBest);
  if (!fs::is_empty(attic))
    notes.front() += fmt::format(" What came later is kept in {}.", attic.string());
  if (state.best_step == 0 || is_there(*this / kBest)) return notes;
  const io::Path best = *this / (state.is_best() ? kLatest : numbered_name(state.best_step));
  if (is_there(best)) {
    io::replace_with_copy(*this / kBest, best, holds_lease_);
  } else {
    notes.push_back(
        fmt::format("the checkpoint of step {}, the best until then, was not kept. {} comes back "
                    "with the next better validation.",
                    state.best_step, kBest));
  }
  return notes;
}

}  // namespace lockstep
