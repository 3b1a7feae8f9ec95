#include "src/checkpoint/out_folder.h"

#include <charconv>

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
  // latest.h5 goes first, so that a user can go back by copying an older checkpoint over it.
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
      io::Checkpoint checkpoint = io::open_checkpoint(path);
      SavedRun::read_from(checkpoint);
      for (const auto& [file, complaint] : damaged) {
        // The run will come to write these names again.
        io::replace_with_link(file.string() + ".damaged", file);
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
  if (damaged.empty()) return std::nullopt;
  refuse("{} There is no whole checkpoint to resume from. To start anew, choose another --out.",
         damaged.front().second);
}

void OutFolder::save(const io::Checkpoint& checkpoint, Index step, bool is_best) const {
  const io::Path path = *this / numbered_name(step);
  io::write_checkpoint(path, checkpoint, holds_lease_);
  restore_links(path, is_best);
  std::map<Index, io::Path> older = numbered();
  older.erase(older.lower_bound(step), older.end());
  for (; std::ssize(older) >= keep_; older.erase(older.begin())) {
    std::error_code ignored;  // A file too many harms nothing.
    fs::remove(older.begin()->second, ignored);
  }
}

void OutFolder::restore_links(const io::Path& checkpoint, bool is_best) const {
  if (is_best && !same_file(checkpoint, *this / kBest))
    io::replace_with_link(*this / kBest, checkpoint, holds_lease_);
  if (!same_file(checkpoint, *this / kLatest))
    io::replace_with_link(*this / kLatest, checkpoint, holds_lease_);
}

}  // namespace lockstep
