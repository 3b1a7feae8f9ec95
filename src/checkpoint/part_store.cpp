#include "src/checkpoint/part_store.h"

#include "src/job/shared_errors.h"

namespace lockstep {

PartStore::PartStore(const Job& job, io::Path folder) : job_(job), folder_(std::move(folder)) {
  std::error_code ignored;
  const std::vector<std::string> places = job.all_gather(fmt::format(
      "{} {}", job.neighbours().front(), std::filesystem::absolute(folder_, ignored).string()));
  is_first_here_ = std::ranges::find(places, places[job.rank()]) - places.begin() == job.rank();
}

FileNames PartStore::from_leader(const FileNames& files) const {
  std::string lines = join(std::vector(files.begin(), files.end()), "\n");
  job_.broadcast(lines);
  const std::vector<std::string> names =
      lines.empty() ? std::vector<std::string>() : split(lines, '\n');
  return {names.begin(), names.end()};
}

std::vector<bool> PartStore::share_leaders_folder() const {
  const std::vector<std::string> leases = job_.all_gather(io::start_of(folder_ / ".lease", 4096));
  std::vector<bool> shares(leases.size());
  for (size_t rank = 0; rank < leases.size(); ++rank) shares[rank] = leases[rank] == leases[0];
  return shares;
}

void PartStore::check_writable(bool writes) const {
  run_and_share_errors(job_, [&] {
    if (!writes) return;
    const io::Path own = folder_ / "workers";
    std::error_code error;
    create_directories(own, error);
    if (error || !io::can_write_in(own))
      refuse(
          "--out: cannot write in {}: {}. With local steps, each worker saves its own state there.",
          own.string(), error ? error.message() : last_system_error());
  });
}

// First each rank takes its share, which is all it takes on a shared file system.
void PartStore::copy(FileNames files, const io::Path& from, const io::Path& to) const {
  files = from_leader(files);
  for (const bool takes_all : {false, true}) {
    run_and_share_errors(job_, [&] {
      std::error_code ignored;
      for (int index = 0; const std::string& file : files) {
        const bool is_mine = takes_all ? is_first_here_ : index++ % job_.size() == job_.rank();
        if (!is_mine || !exists(from / file, ignored) || exists(to / file, ignored)) continue;
        io::make_folder((to / file).parent_path());
        io::replace_with_link(to / file, from / file);
      }
    });
  }
}

void PartStore::remove(FileNames files) const {
  std::erase_if(files, [](const std::string& file) { return !file.starts_with("workers/"); });
  files = from_leader(files);
  if (files.empty()) return;
  run_and_share_errors(job_, [&] {
    std::error_code ignored;  // A file too many harms nothing, and other ranks remove the same.
    for (const std::string& file : is_first_here_ ? files : FileNames())
      std::filesystem::remove(folder_ / file, ignored);
  });
}

void PartStore::remove_all_but(const std::optional<FileNames>& in_use, bool has_workers) const {
  bool is_known = in_use.has_value();
  job_.broadcast(is_known);
  const FileNames kept = from_leader(in_use.value_or(FileNames()));
  run_and_share_errors(job_, [&] {
    for (const std::string kind : {"parts/", "workers/"}) {
      if (!job_.is_leader() && !(is_first_here_ && has_workers && kind == "workers/")) continue;
      for (const std::string& name : files_in(folder_ / kind)) {
        const io::Path path = folder_ / kind / name;
        const auto is_part = [&] {
          return io::checkpoint_kind(path) == (kind == "parts/" ? "part" : "worker");
        };
        const bool is_temporary =
            (name.starts_with(".step-") || name.starts_with(".frozen-")) && name.ends_with(".tmp");
        std::error_code ignored;
        if (is_temporary || (is_known && !kept.contains(kind + name) && is_part()))
          std::filesystem::remove(path, ignored);
      }
    }
  });
}

// Returns what is wrong with it, or nothing.
std::string PartStore::verify(Located& part) const {
  std::string complaint;
  for (const io::Path& folder : part.folder.empty() ? searched_ : std::vector<io::Path>()) {
    try {
      io::read_part(folder, part);
      part.folder = folder;
      return "";
    } catch (const Error& error) {
      if (complaint.empty()) complaint = error.what();
    }
  }
  return complaint;
}

std::string PartStore::locate(const std::vector<WorkerPart>& parts, const io::Path& folder) {
  searched_ = {folder.empty() ? "." : folder, folder_};
  located_.clear();
  for (const WorkerPart& part : parts) located_.push_back({part});
  std::vector<std::string> complaints(parts.size());
  const auto usual_rank = [&](const WorkerPart& part) { return part.worker % job_.size(); };
  for (const bool looks_at_all : {false, true}) {
    std::string found(parts.size(), 'n');
    job_.while_busy([&] {
      for (size_t i = 0; i < parts.size(); ++i) {
        if (located_[i].holder >= 0 ||
            !(looks_at_all ? is_first_here_ : usual_rank(parts[i]) == job_.rank()))
          continue;
        complaints[i] = verify(located_[i]);
        found[i] = complaints[i].empty() ? 'y' : 'n';
      }
    });
    for (int rank = 0; const std::string& theirs : job_.all_gather(found)) {
      for (size_t i = 0; i < parts.size(); ++i) {
        if (located_[i].holder < 0 && theirs[i] == 'y') located_[i].holder = rank;
      }
      ++rank;
    }
  }
  const auto lost = std::ranges::find(located_, -1, &Located::holder);
  if (lost == located_.end()) return "";
  std::string complaint = complaints[lost - located_.begin()];
  job_.broadcast(complaint, usual_rank(*lost));
  return fmt::format("For worker {} on {}, {}", lost->worker, rank_name(job_, usual_rank(*lost)),
                     complaint);
}

void PartStore::transfer(Located& part, int receiver) const {
  constexpr Index kPieceBytes = Index{4} << 20;
  if (job_.rank() == part.holder) {
    const io::Mapping file = io::Mapping::of_file(part.folder / part.file);
    for_each_piece(std::ssize(file.text()), kPieceBytes, [&](Range piece) {
      job_.send(std::string(file.text().substr(piece.begin, piece.size())), part.holder, receiver);
      file.forget(piece);
    });
    job_.send(std::string(), part.holder, receiver);
  } else if (job_.rank() == receiver) {
    io::PendingFile pending(folder_ / part.file);
    const io::Descriptor file = pending.create();
    for (std::string piece; !(piece = job_.send(std::string(), part.holder, receiver)).empty();)
      io::write_all(file, piece, folder_ / part.file);
    pending.commit();
    part.folder = folder_;
  }
}

std::map<int, io::Checkpoint> PartStore::fetch(const std::set<int>& workers) {
  std::set<int> whole = workers;
  for (const Located& part : located_) {
    if (part.holder < 0) whole.erase(part.worker);
  }
  std::string lacks(located_.size(), 'n');
  job_.while_busy([&] {
    for (size_t i = 0; i < located_.size(); ++i)
      lacks[i] = whole.contains(located_[i].worker) && !verify(located_[i]).empty() ? 'y' : 'n';
  });
  const std::vector<std::string> all_lack = job_.all_gather(lacks);
  std::map<int, io::Checkpoint> states;
  job_.while_busy([&] {
    for (size_t i = 0; i < located_.size(); ++i) {
      Located& part = located_[i];
      for (int rank = 0; rank < job_.size(); ++rank) {
        if (all_lack[rank][i] == 'y') transfer(part, rank);
      }
      if (!whole.contains(part.worker)) continue;
      io::Checkpoint read = io::read_part(part.folder, part, io::ReadMode::kUnverified);
      io::Checkpoint& state = states[part.worker];
      state.name = read.name;
      state.texts.merge(read.texts);
      std::ranges::move(read.arrays, std::back_inserter(state.arrays));
    }
  });
  return states;
}

}  // namespace lockstep
