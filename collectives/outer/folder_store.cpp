#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>

#include "collectives/outer/store.h"
#include "ops/base/text.h"

namespace lockstep::outer {
namespace {

using StoredFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// A full disk or a lost mount may come back. A missing right will not.
[[noreturn]] void throw_for_file(const char* verb, const std::string& path, int number) {
  const std::string text =
      fmt::format("cannot {} {}: {}", verb, path, std::generic_category().message(number));
  if (number == EACCES || number == EPERM || number == ENOTDIR || number == EROFS ||
      number == EEXIST)
    refuse("{}.", text);
  throw Unreachable(text);
}

class FolderStore : public Store {
 public:
  explicit FolderStore(const std::string& folder) : folder_(std::filesystem::absolute(folder)) {}

  std::optional<std::string> get(const std::string& name, Index most) override {
    const std::filesystem::path path = folder_ / name;
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0 && errno == ENOENT) {
      check_is_there();
      return {};
    }
    const StoredFile file(descriptor < 0 ? nullptr : fdopen(descriptor, "rb"), std::fclose);
    struct stat status {};
    if (!file || fstat(descriptor, &status) != 0) throw_for_file("read", path, errno);
    if (!S_ISREG(status.st_mode)) refuse("{} is not a file.", path.string());
    std::string bytes(std::min<Index>(status.st_size, most + 1), 0);
    bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
    if (std::ferror(file.get()) != 0) throw_for_file("read", path, errno);
    return bytes;
  }

  // link() gives a finished file its name only if that is free, on NFS too.
  bool put(const std::string& name, std::string_view bytes) override {
    const std::filesystem::path path = folder_ / name;
    make_parents(path);
    std::random_device random;
    const std::filesystem::path temporary =
        path.parent_path() / fmt::format(".{:08x}{:08x}.tmp", random(), random());
    const StoredFile file(std::fopen(temporary.c_str(), "wbxe"), std::fclose);
    if (!file) throw_for_file("write", path, errno);
    const bool is_written =
        std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
        std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0;
    int failure = is_written && link(temporary.c_str(), path.c_str()) == 0 ? 0 : errno;
    if (is_written && (failure == EPERM || failure == EOPNOTSUPP || failure == ENOSYS)) {
      // A mounted bucket has no links.
      failure = access(path.c_str(), F_OK) == 0                     ? EEXIST
                : std::rename(temporary.c_str(), path.c_str()) == 0 ? 0
                                                                    : errno;
    }
    unlink(temporary.c_str());
    if (failure != 0 && failure != EEXIST) throw_for_file("write", path, failure);
    // A checkpoint that follows must not outlast this name in a crash.
    if (const StoredFile folder{std::fopen(path.parent_path().c_str(), "re"), std::fclose})
      fsync(fileno(folder.get()));
    return failure == 0;
  }

  void expect_objects() override { has_been_seen_ = true; }

 private:
  // Once the store has been seen, it is not made again: its file system may only be unmounted.
  void check_is_there() const {
    std::error_code ignored;
    if (has_been_seen_ && !exists(folder_, ignored))
      throw Unreachable(fmt::format("there is no folder {}", folder_.string()));
  }

  void make_parents(const std::filesystem::path& path) {
    check_is_there();
    std::error_code error;
    create_directories(path.parent_path(), error);
    if (error) throw_for_file("make", path.parent_path(), error.value());
    has_been_seen_ = true;
  }

  std::filesystem::path folder_;
  std::atomic<bool> has_been_seen_ = false;
};

}  // namespace

std::unique_ptr<Store> open_folder_store(const std::string& folder) {
  return std::make_unique<FolderStore>(folder);
}

}  // namespace lockstep::outer
