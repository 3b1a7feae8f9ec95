#pragma once

#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "io/file.h"

// The little of HDF5 that Lockstep needs. Failures are thrown as hdf5::Failure.
namespace lockstep::io::hdf5 {

struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Not every build of HDF5 is safe on threads. Hold one of these around the calls below.
class Lock {
 public:
  Lock();

 private:
  std::lock_guard<std::recursive_mutex> guard_;
};

// Owns any HDF5 identifier.
class Handle {
 public:
  Handle() = default;
  explicit Handle(std::int64_t id);
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, -1)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Handle();
  std::int64_t id() const { return id_; }
  // Unlike the destructor, reports what could not be written.
  void close();

 private:
  std::int64_t id_ = -1;
};

enum class Stored { kFloat32, kBfloat16, kFloat16, kInt8, kInt32 };

// Files carry no times and no locks, and all their metadata has checksums.
Handle create_file(const Path& path);
Handle write_numbers(const Handle& file, const std::string& path, std::span<const Index> shape,
                     ConstFloats values, Stored as = Stored::kFloat32);
// For an array that is written in pieces: `bytes` are some rows of its first axis, in its own type.
Handle create_numbers(const Handle& file, const std::string& path, std::span<const Index> shape,
                      Stored as);
void write_rows(const Handle& dataset, Range rows, ConstBytes bytes);
Handle write_texts(const Handle& file, const std::string& path,
                   const std::vector<std::string>& texts);
Handle write_text(const Handle& file, const std::string& path, const std::string& text);
// Lets other programs follow `path` to the data set of that path in another file.
void write_external_link(const Handle& file, const std::string& path, const std::string& other);
void write_attribute(const Handle& object, const char* name, const std::string& text);
void write_attribute(const Handle& object, const char* name, Index number);

bool is_hdf5(std::string_view contents);
Handle open_file(const Path& path);
Handle open_image(ConstBytes contents);
Handle open_object(const Handle& file, const std::string& path);  // By hard links alone.
// The same object's path by hard links. A soft link cannot leave the file, unlike an external one.
std::string follow_soft_links(const Handle& file, const std::string& path);
bool has_link(const Handle& file, const std::string& path);
std::vector<std::string> datasets_in(const Handle& file);
bool has_attribute(const Handle& object, const char* name);
std::string text_attribute(const Handle& object, const char* name);
std::vector<std::string> texts_attribute(const Handle& object, const char* name);
Index number_attribute(const Handle& object, const char* name);

// Accepts only a plain data set that lies whole inside this file, reached by hard links. Anything
// else could make HDF5 open other files or run filter code.
Handle open_dataset(const Handle& file, const std::string& path);
std::vector<Index> shape_of(const Handle& dataset);
Stored type_of_numbers(const Handle& dataset);  // Any but kInt32.
// Where the values of a data set begin in the file, in bytes.
Index offset_of_numbers(const Handle& dataset);
std::string read_text(const Handle& dataset);

}  // namespace lockstep::io::hdf5
