#include "io/file_watch.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

#include "ops/base/error.h"

namespace lockstep::io {

// The signal handler may take no lock, so these lie in a fixed array.
struct FileWatch::Guarded {
  std::atomic<std::byte*> begin = nullptr;
  std::atomic<std::byte*> end = nullptr;
  std::atomic<bool> was_cut = false;
};

namespace {

std::array<FileWatch::Guarded, 256> all_guarded;
const Index page_bytes = sysconf(_SC_PAGESIZE);

void on_bus_error(int number, siginfo_t* info, void* /*context*/) {
  auto* address = static_cast<std::byte*>(info->si_addr);
  for (FileWatch::Guarded& guarded : all_guarded) {
    if (address < guarded.begin || address >= guarded.end) continue;
    guarded.was_cut = true;
    std::byte* page = address - (address - guarded.begin) % page_bytes;
    if (mmap(page, guarded.end - page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
        page)
      return;
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

FileWatch::FileWatch(const Descriptor& file, Bytes pages)
    : file_(fcntl(file.get(), F_DUPFD_CLOEXEC, 0)), size_(std::ssize(pages)) {
  guarded_ = std::ranges::find_if(all_guarded, [&](Guarded& slot) {
    std::byte* unused = nullptr;
    return slot.begin.compare_exchange_strong(unused, pages.data());
  });
  if (guarded_ == all_guarded.end())
    fail("more than {} files are mapped at once.", all_guarded.size());
  guarded_->was_cut = false;
  guarded_->end = pages.data() + size_;
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

FileWatch::~FileWatch() {
  guarded_->end = nullptr;
  guarded_->begin = nullptr;
}

std::pair<Index, Index> FileWatch::stamp() const {
  struct stat status {};
  if (fstat(file_.get(), &status) != 0) return {};  // On NFS, another host has removed it.
  return {status.st_size, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

std::string FileWatch::identity() const {
  struct stat status {};
  if (fstat(file_.get(), &status) != 0) return std::to_string(getpid());
  return fmt::format("{} {} {} {}.{}", status.st_dev, status.st_ino, status.st_size,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

bool FileWatch::was_cut() const { return guarded_->was_cut || stamp().first < size_; }

}  // namespace lockstep::io
