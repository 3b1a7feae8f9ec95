#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "ops/base/types.h"

namespace lockstep::io {

using Path = std::filesystem::path;

using Check = std::function<void()>;

class FileWatch;

// Closes a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor();
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  int get() const { return number_; }

 private:
  int number_;
};

// For a file that has just been opened. Refuses what is missing, unreadable, empty or not regular.
Index size_of_input(const Descriptor& file, const Path& path);

// An mmap region, of a file or anonymous. Its pages take no memory until they are touched.
class Mapping {
 public:
  Mapping() = default;
  static Mapping of_file(const Path& path);  // It refuses as size_of_input does.
  static Mapping anonymous(Index bytes);
  static Mapping shared(const Descriptor& file, Index bytes);  // Writes to it reach the file.

  // Releases the pages of a range whose ends are both rounded down to a page boundary. A file's
  // pages are read again if they are touched; anonymous ones turn to zeros.
  void forget(Range bytes) const;

  const FileWatch* watch() const { return watch_.get(); }  // Null unless it maps a file.
  Bytes bytes() const { return {pages_.get(), pages_ ? pages_.get_deleter().size : 0}; }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(pages_.get()), bytes().size()};
  }

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* pages) const;
  };

  Mapping(void* pages, size_t size) : pages_(static_cast<std::byte*>(pages), Unmap{size}) {}

  std::unique_ptr<std::byte, Unmap> pages_{nullptr, Unmap{0}};
  std::shared_ptr<FileWatch> watch_;
};

// An atomic write: fill `temporary()`, then `commit` syncs it and renames it to the destination.
class PendingFile {
 public:
  explicit PendingFile(Path destination);
  ~PendingFile();
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;

  const Path& temporary() const { return temporary_; }
  Descriptor create() const;  // Opens that for writing.
  // Calls `last_check`, which may throw, between the sync and the rename.
  void commit(const Check& last_check = {});
  void set_destination(Path path) { destination_ = std::move(path); }  // In the same folder.

 private:
  Path destination_;
  Path temporary_;
};

// Finds out by writing a temporary file. On failure errno has the cause.
bool can_write_in(const Path& folder);

// Up to `count` bytes from the start of a file, or none if it cannot be read.
std::string start_of(const Path& path, Index count);

void write_all(const Descriptor& file, std::string_view text, const Path& name);
void replace_file(const Path& path, std::string_view text, const Check& last_check = {});

void replace_with_copy(const Path& path, const Path& existing, const Check& last_check = {});
// A hard link, or where the file system has none, a copy.
void replace_with_link(const Path& path, const Path& existing, const Check& last_check = {});

void make_folder(const Path& path);  // With its parents, unless it exists.

}  // namespace lockstep::io
