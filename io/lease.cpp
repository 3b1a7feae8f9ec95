#include "io/lease.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <sstream>

#include "ops/base/error.h"
#include "ops/base/machine.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

std::string first_line_of(const Path& path) {
  constexpr Index kLongestLine = 4096;
  const std::string start = start_of(path, kLongestLine);
  return start.substr(0, start.find('\n'));
}

// Returns a process's start time, which tells it from a later one with its pid. Empty if gone.
std::string birth_of(const std::string& process) {
  constexpr size_t kStartTimeField = 19;  // Counted from the state.
  const std::string line = first_line_of("/proc/" + process + "/stat");
  if (line.find(')') == std::string::npos) return "";
  const std::vector<std::string> fields = split(trim(line.substr(line.rfind(')') + 1)), ' ');
  return fields.size() > kStartTimeField && fields[0] != "Z" ? fields[kStartTimeField] : "";
}

struct Holder {
  std::string host;
  std::string processes;  // The pid namespace: containers cannot see each other's processes.
  std::string process;
  std::string birth;
  std::string job;
  std::string folder;  // Its inode, since a copy of a folder has a copy of its lease.

  static Holder this_process(const Path& folder) {
    struct stat status {};
    stat(folder.c_str(), &status);
    const char* job = job_id();
    std::error_code ignored;
    const std::string space = std::filesystem::read_symlink("/proc/self/ns/pid", ignored);
    return {host_name(),
            "in-" + space,
            std::to_string(getpid()),
            birth_of("self"),
            job == nullptr ? "none" : job,
            std::to_string(status.st_ino)};
  }

  static Holder in(const std::string& line) {
    Holder holder;
    std::istringstream(line) >> holder.host >> holder.processes >> holder.process >> holder.birth >>
        holder.job >> holder.folder;
    return holder;
  }

  std::string line() const {
    return fmt::format("{} {} {} {} {} {}", host, processes, process, birth, job, folder);
  }
};

}  // namespace

const char* job_id() {
  const char* own = std::getenv("LOCKSTEP_JOB_ID");
  return own != nullptr ? own : std::getenv("SLURM_JOB_ID");
}

void Lease::take() const {
  PendingFile pending(path_);
  replace_file(pending.temporary(), mine_ + "\n");
  // A link fails if the name is taken, also over NFS. Where two take over at once, or there are no
  // links, the later rename wins and the other finds out before it renames anything else.
  if (link(pending.temporary().c_str(), path_.c_str()) == 0) return;
  refuse_if_held(pending.temporary());
  pending.commit();
}

Lease::Lease(const Path& folder)
    : path_(folder / ".lease"), mine_(Holder::this_process(folder).line()) {
  try {
    take();
  } catch (const Error& error) {
    if (error.status() == ExitStatus::kBadInput) throw;
    take();  // A job that started at the same moment may have swept the temporary file away.
  }
  heartbeat_.emplace(kExpirySeconds / 12, [this] {
    const std::string holder = first_line_of(path_);
    if (holder == mine_) utimensat(AT_FDCWD, path_.c_str(), nullptr, 0);
    if (holder != mine_ && !holder.empty()) lost_ = true;
  });
}

Lease::~Lease() {
  heartbeat_.reset();
  if (first_line_of(path_) == mine_) unlink(path_.c_str());
}

void Lease::refuse_if_held(const Path& fresh_file) const {
  // Both times are the file server's, whatever the hosts' clocks say.
  struct stat theirs {};
  struct stat fresh {};
  if (stat(path_.c_str(), &theirs) != 0 || stat(fresh_file.c_str(), &fresh) != 0) return;
  const auto silence = static_cast<double>(fresh.st_mtime - theirs.st_mtime);
  const Holder other = Holder::in(first_line_of(path_));
  const Holder me = Holder::in(mine_);
  const bool is_local = other.host == me.host && other.processes == me.processes;
  const bool is_copy = is_local && !other.folder.empty() && other.folder != me.folder;
  if (silence > kExpirySeconds || is_copy ||
      (is_local ? birth_of(other.process) != other.birth : me.job != "none" && other.job == me.job))
    return;
  refuse(
      "{} is in use by process {} on {}{}. Choose another --out; if that job is dead, try again in "
      "{}.",
      path_.parent_path().string(), printable(other.process), printable(other.host),
      other.job == "none" ? "" : fmt::format(" (job {})", printable(other.job)),
      format_duration(kExpirySeconds + 1 - silence));
}

void Lease::check() const {
  const std::string holder = first_line_of(path_);
  if (holder == mine_) return;
  if (holder.empty())
    fail(
        "{} is gone: the folder was moved or emptied while the run went on, or another job took it "
        "over.",
        path_.string());
  fail("a job on {} has taken {} over, so this one stops without writing.",
       printable(Holder::in(holder).host), path_.parent_path().string());
}

void Lease::check_cheaply() const {
  if (lost_) check();
}

}  // namespace lockstep::io
