#include "io/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "io/file_watch.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void Mapping::Unmap::operator()(std::byte* pages) const { munmap(pages, size); }

Index size_of_input(const Descriptor& file, const Path& path) {
  struct stat status {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) {
    refuse("cannot read {}: {}.", path.string(), last_system_error());
  }
  if (S_ISDIR(status.st_mode)) refuse("{} is a folder, not a file.", path.string());
  if (!S_ISREG(status.st_mode))
    refuse("{} is a pipe or a device. Save it to a file first.", path.string());
  if (status.st_size == 0) refuse("{} is empty.", path.string());
  return status.st_size;
}

Mapping Mapping::of_file(const Path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const Index size = size_of_input(file, path);
  void* pages = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (pages == MAP_FAILED) refuse("cannot map {}: {}.", path.string(), last_system_error());
  Mapping mapping(pages, static_cast<size_t>(size));
  mapping.watch_ = std::make_shared<FileWatch>(file, mapping.bytes());
  return mapping;
}

void Mapping::forget(Range bytes) const {
  const Index page = sysconf(_SC_PAGESIZE);
  madvise(pages_.get() + bytes.begin / page * page, (bytes.end / page - bytes.begin / page) * page,
          MADV_DONTNEED);
}

Mapping Mapping::anonymous(Index bytes) {
  if (bytes == 0) return {};
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED)
    fail("out of memory: {} more is needed.", format_bytes(static_cast<double>(bytes)));
  return {pages, static_cast<size_t>(bytes)};
}

Mapping Mapping::shared(const Descriptor& file, Index bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (pages == MAP_FAILED) fail("cannot map a temporary file: {}.", last_system_error());
  return {pages, static_cast<size_t>(bytes)};
}

PendingFile::PendingFile(Path destination)
    : destination_(std::move(destination)),
      temporary_(destination_.parent_path() /
                 fmt::format(".{}.{}.tmp", destination_.filename().string(), getpid())) {
  unlink(temporary_.c_str());  // A killed process with the same id may have left one.
}

PendingFile::~PendingFile() { unlink(temporary_.c_str()); }

Descriptor PendingFile::create() const {
  const int number = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (number < 0) fail("cannot write {}: {}.", destination_.string(), last_system_error());
  return Descriptor(number);
}

void PendingFile::commit(const Check& last_check) {
  const Descriptor file(open(temporary_.c_str(), O_RDONLY | O_CLOEXEC));
  const bool synced = file.get() >= 0 && fsync(file.get()) == 0;
  if (synced && last_check) last_check();
  if (!synced || rename(temporary_.c_str(), destination_.c_str()) != 0) {
    fail("cannot write {}: {}.", destination_.string(), last_system_error());
  }
  // Some network file systems cannot sync a folder. The file itself is safe by now.
  const Path parent = destination_.has_parent_path() ? destination_.parent_path() : ".";
  const Descriptor folder(open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.get() >= 0) fsync(folder.get());
}

std::string start_of(const Path& path, Index count) {
  std::string start(count, '\0');
  std::ifstream file(path, std::ios::binary);
  start.resize(file.read(start.data(), count).gcount());
  return start;
}

bool can_write_in(const Path& folder) {
  std::string name = folder / ".probe.XXXXXX";
  const Descriptor file(mkstemp(name.data()));
  return file.get() >= 0 && unlink(name.c_str()) == 0 && write(file.get(), "?", 1) == 1;
}

void write_all(const Descriptor& file, std::string_view text, const Path& name) {
  while (!text.empty()) {
    const ssize_t written = write(file.get(), text.data(), text.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail("cannot write {}: {}.", name.string(), last_system_error());
    text.remove_prefix(written);
  }
}

void replace_file(const Path& path, std::string_view text, const Check& last_check) {
  PendingFile pending(path);
  write_all(pending.create(), text, path);
  pending.commit(last_check);
}

void replace_with_copy(const Path& path, const Path& existing, const Check& last_check) {
  PendingFile pending(path);
  std::error_code error;
  std::filesystem::copy_file(existing, pending.temporary(), error);
  if (error) fail("cannot write {}: {}.", path.string(), error.message());
  pending.commit(last_check);
}

void replace_with_link(const Path& path, const Path& existing, const Check& last_check) {
  PendingFile pending(path);
  if (linkat(AT_FDCWD, existing.c_str(), AT_FDCWD, pending.temporary().c_str(),
             AT_SYMLINK_FOLLOW) == 0)
    return pending.commit(last_check);
  replace_with_copy(path, existing, last_check);
}

void make_folder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail("cannot make the folder {}: {}.", path.string(), error.message());
}

}  // namespace lockstep::io
