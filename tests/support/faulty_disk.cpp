// Preloaded into the program, this harms it at one of its calls that change files.
//
//   FAULTY_FOLDER   only calls on paths that contain this count
//   FAULTY_CALLS    names, for those that make, rename and remove; or writes
//   FAULTY_AT       the number of the call, from 1
//   FAULTY_HOW      kill; full, which fails this write and all later ones; or the seconds to stall
//
// When the call comes, it says so on standard error.

#include <dlfcn.h>
#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <thread>

namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Returns whether the call must fail.
bool harm(const char* kind, const std::string& path) {
  static std::atomic<long> calls = 0;
  const long at = std::strtol(setting("FAULTY_AT").c_str(), nullptr, 10);
  if (setting("FAULTY_CALLS") != kind || path.find(setting("FAULTY_FOLDER")) == std::string::npos)
    return false;
  const long call = ++calls;
  const std::string how = setting("FAULTY_HOW");
  if (call == at) std::fprintf(stderr, "harming %s\n", path.c_str());
  if (how == "full") return call >= at;
  if (call == at && how == "kill") std::raise(SIGKILL);
  if (call == at)
    std::this_thread::sleep_for(std::chrono::duration<double>(std::strtod(how.c_str(), nullptr)));
  return false;
}

std::string path_of(int file) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file), ignored);
}

template <class Result, class... Arguments>
Result pass_on(const char* name, const char* kind, const std::string& path,
               Arguments... arguments) {
  const int error = errno;
  const bool fails = harm(kind, path);
  errno = fails ? ENOSPC : error;
  return fails ? -1
               : reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved.
extern "C" {

int rename(const char* from, const char* to) noexcept {
  return pass_on<int>("rename", "names", to, from, to);
}
int remove(const char* path) noexcept { return pass_on<int>("remove", "names", path, path); }
int mkdir(const char* path, mode_t mode) noexcept {
  return pass_on<int>("mkdir", "names", path, path, mode);
}
int unlinkat(int folder, const char* path, int flags) noexcept {
  return pass_on<int>("unlinkat", "names", path_of(folder) + "/" + path, folder, path, flags);
}
int ftruncate(int file, off_t size) noexcept {
  return pass_on<int>("ftruncate", "names", path_of(file), file, size);
}
ssize_t write(int file, const void* bytes, size_t count) {
  return pass_on<ssize_t>("write", "writes", path_of(file), file, bytes, count);
}
ssize_t pwrite(int file, const void* bytes, size_t count, off_t at) {
  return pass_on<ssize_t>("pwrite", "writes", path_of(file), file, bytes, count, at);
}
ssize_t pwrite64(int file, const void* bytes, size_t count, off_t at) {
  return pass_on<ssize_t>("pwrite64", "writes", path_of(file), file, bytes, count, at);
}
ssize_t sendfile(int to, int from, off_t* at, size_t count) noexcept {
  return pass_on<ssize_t>("sendfile", "writes", path_of(to), to, from, at, count);
}
int fsync(int file) { return pass_on<int>("fsync", "writes", path_of(file), file); }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
