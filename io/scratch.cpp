#include "io/scratch.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "ops/base/digest.h"
#include "ops/base/error.h"
#include "ops/base/machine.h"
#include "ops/base/text.h"

namespace lockstep::io {

// The first to lock the file fills it, marks it as whole in one more byte, and unlinks it. One that
// a killed process has left is filled again by the next start.
Mapping unpack_to_scratch(const std::string& name, const std::string& identity, Index bytes,
                          const std::function<void(Bytes)>& unpack) {
  std::error_code error;
  const Path folder = std::filesystem::temp_directory_path(error);
  const Path path =
      folder / fmt::format("lockstep-{:016x}.unpacked",
                           hash_of(fmt::format("{} {} {}", host_name(), getuid(), identity)));
  const auto check = [&](bool holds) {
    if (holds) return;
    refuse(
        "{} unpacks to {}, and that cannot be written in {}: {}. Set TMPDIR to a folder with room, "
        "or store the array without chunks, or as .npy.",
        name, format_bytes(static_cast<double>(bytes)), error ? "TMPDIR" : folder.string(),
        error ? error.message() : last_system_error());
  };
  check(!error);
  const Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
  struct stat status {};
  check(file.get() >= 0 && fstat(file.get(), &status) == 0);
  errno = EPERM;
  check(status.st_uid == getuid());
  // Without locks each process writes the same bytes, which harms nothing.
  while (flock(file.get(), LOCK_EX) != 0 && errno == EINTR) {
  }
  const std::shared_ptr<void> release(nullptr, [&](void* /*nothing*/) {
    unlink(path.c_str());
    flock(file.get(), LOCK_UN);
  });
  errno = posix_fallocate(file.get(), 0, bytes + 1);  // A full disk would otherwise be a bus error.
  check(errno == 0);
  Mapping memory = Mapping::shared(file, bytes + 1);
  if (memory.bytes().back() == std::byte{0}) unpack(memory.bytes().first(bytes));
  memory.bytes().back() = std::byte{1};
  return memory;
}

}  // namespace lockstep::io
