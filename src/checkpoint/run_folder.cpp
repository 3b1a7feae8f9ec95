#include "src/checkpoint/run_folder.h"

#include <charconv>

#include "ops/base/clock.h"
#include "src/checkpoint/open.h"
#include "src/checkpoint/saved_run.h"

namespace lockstep {

namespace fs = std::filesystem;

std::string numbered_name(Index step) { return fmt::format("checkpoint-{}.h5", step); }

std::optional<Index> step_in_name(const std::string& name) {
  Index step = 0;
  std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), step);
  return name == numbered_name(step) ? std::optional(step) : std::nullopt;
}

FileNames files_in(const io::Path& folder) {
  FileNames names;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored))
    names.insert(entry.path().filename());
  return names;
}

FileNames parts_listed_in(const io::Checkpoint& checkpoint) {
  FileNames parts;
  for (const io::NamedArray& array : checkpoint.arrays) parts.insert(array.part.file);
  for (const WorkerPart& part : worker_parts_of(checkpoint)) parts.insert(part.file);
  parts.erase("");
  return parts;
}

RunFolder::RunFolder(io::Path folder, Index keep, Index part_bytes)
    : folder_(std::move(folder)), keep_(keep), part_bytes_(part_bytes) {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) refuse("--out: cannot make the folder {}: {}.", folder_.string(), error.message());
  if (!io::can_write_in(folder_))
    refuse("--out: cannot write in {}: {}.", folder_.string(), last_system_error());
  lease_ = std::make_unique<io::Lease>(folder_);
  // What a killed job has left. Only our own names are touched.
  for (const std::string& name : files_in(folder_)) {
    for (const char* start :
         {".checkpoint-", ".latest.h5.", ".best.h5.", ".summary.json.", ".starts.json.",
          ".held-out.txt.", ".restarts.", "..lease.", "...lease."}) {
      if (name.starts_with(start) && name.ends_with(".tmp")) fs::remove(folder_ / name, error);
    }
  }
}

std::vector<io::Path> RunFolder::checkpoints() const {
  std::map<Index, io::Path, std::greater<>> numbered;
  for (const auto& [name, file] : files_) {
    if (const std::optional<Index> step = step_in_name(name)) numbered[*step] = folder_ / name;
  }
  // latest.h5 goes first, since a user may have put an earlier checkpoint there.
  std::vector<io::Path> all;
  if (files_.contains(kLatest)) all.push_back(folder_ / kLatest);
  for (const auto& [step, path] : numbered) all.push_back(path);
  return all;
}

void RunFolder::record(const std::string& name, FileNames parts) {
  for (const std::string& part : parts) ++users_[part];
  std::error_code ignored;
  const File before =
      std::exchange(files_[name], {fs::last_write_time(folder_ / name, ignored), std::move(parts)});
  for (const std::string& part : before.parts) {
    if (--users_[part] == 0) unused_.insert(users_.extract(part).key());
  }
}

void RunFolder::scan() {
  const double started = now();
  std::error_code error;
  const fs::directory_iterator entries(folder_, error);
  if (error) fail("cannot list {}/: {}.", folder_.string(), error.message());
  FileNames gone;
  for (const auto& [name, file] : files_) gone.insert(gone.end(), name);
  for (const fs::directory_entry& entry : entries) {
    const std::string name = entry.path().filename();
    const std::optional<Index> step = step_in_name(name);
    if (!name.ends_with(".h5") ||
        (gone.erase(name) > 0 && (step || files_[name].written == entry.last_write_time(error))))
      continue;
    try {
      const io::Checkpoint index = open_checkpoint(entry.path(), io::ReadMode::kIndex);
      record(name, parts_listed_in(index));
      if (step && index.kind == "training") steps_.insert(*step);
    } catch (const Error&) {
      record(name, {});
      has_unreadable_ |= step || name == kLatest || name == kBest;
    }
  }
  for (const std::string& name : gone) {
    record(name, {});
    files_.erase(name);
    steps_.erase(step_in_name(name).value_or(-1));
  }
  // So that a save's work does not grow with the number of checkpoints that are kept.
  constexpr size_t kFewFiles = 100;
  next_scan_ = files_.size() < kFewFiles ? 0 : now() + 20 * (now() - started);
}

void RunFolder::commit(io::CheckpointWriter& writer, const TrainState& state,
                       const FileNames& parts) {
  const std::string name = numbered_name(state.step);
  const io::Path path = folder_ / name;
  // One from before a restart is ours to replace. Anything else is kept.
  if (exists(path) && io::checkpoint_kind(path) != "training")
    io::replace_with_link(path.string() + ".damaged", path, holds_lease());
  writer.commit(path, holds_lease());
  record(name, parts);
  steps_.insert(state.step);
  publish(name, state.stands_as_best());
  drop_old(state.step);
}

void RunFolder::drop_old(Index step) {
  const auto excess = [&] {
    return std::ssize(steps_) - std::distance(steps_.upper_bound(step), steps_.end()) - keep_;
  };
  if (excess() > 0 && now() >= next_scan_) scan();
  for (; excess() > 0; steps_.erase(steps_.begin())) {
    const std::string name = numbered_name(*steps_.begin());
    lease_->check();
    std::error_code error;  // A file too many harms nothing, as long as its parts stay.
    fs::remove(folder_ / name, error);
    if (error) continue;
    record(name, {});
    files_.erase(name);
  }
}

void RunFolder::publish(const std::string& name, bool is_best) {
  if (is_best) copy_as(kBest, name);
  copy_as(kLatest, name);
}

void RunFolder::copy_as(const std::string& name, const std::string& existing) {
  if (name == existing) return;
  duplicate(folder_ / name, folder_ / existing);
  record(name, parts_of(existing));
}

// Writing to a file destroys it under all its names, so only large ones share their bytes.
void RunFolder::duplicate(const io::Path& path, const io::Path& existing) const {
  std::error_code ignored;
  if (static_cast<Index>(fs::file_size(existing, ignored)) <= part_bytes_ / 16)
    return io::replace_with_copy(path, existing, holds_lease());
  io::replace_with_link(path, existing, holds_lease());
  fs::permissions(path, fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write,
                  fs::perm_options::remove, ignored);
}

std::optional<FileNames> RunFolder::parts_in_use() const {
  if (has_unreadable_) return {};
  FileNames parts;
  for (const auto& [part, count] : users_) parts.insert(parts.end(), part);
  return parts;
}

FileNames RunFolder::take_unused_parts() {
  std::erase_if(unused_, [&](const std::string& part) { return users_.contains(part); });
  return std::exchange(unused_, {});
}

}  // namespace lockstep
