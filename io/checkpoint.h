#pragma once

#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "io/hdf5.h"
#include "ops/base/digest.h"
#include "ops/base/error.h"
#include "ops/tensor.h"

// docs/checkpoints.md describes the file.
namespace lockstep::io {

constexpr Index kNewestFormat = 3;

// Arrays go through memory in pieces of this many values, so that none needs a second copy.
constexpr Index kArrayPiece = Index{1} << 20;

// A file that holds some arrays of a checkpoint. It is named after its contents, and never changes.
struct Part {
  std::string file;  // Relative to the checkpoint's folder.
  std::string digest;
};

struct NamedArray {
  std::string path;  // Such as model/dense_1/weight.
  std::vector<Index> shape;
  std::vector<float> values;
  // The file holds it as int8, or else in `type`. Callers always see fp32.
  bool is_int8 = false;
  DType type = DType::kFp32;
  // If it has no `values`, this gives those from index `first` on, from a file or a device.
  std::function<void(Index first, Floats out)> source;
  std::string checksum;  // If its source is a checkpoint. A copy is checked against it.
  Part part;             // If it was read from one.

  Index size() const {
    return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies<>());
  }
  void read(Index first, Floats out) const;
  std::vector<float> read_all() const;
  // Calls `visit` with each of the ranges in which the array is written.
  void for_each_stored_piece(const std::function<void(Range)>& visit) const;
};

struct Checkpoint {
  std::string kind = "training";
  std::map<std::string, std::string> texts;
  std::vector<NamedArray> arrays;
  Index format_version = kNewestFormat;  // Of the file that it was read from.
  std::string name;                      // Of the file it was read from, for messages.

  const NamedArray* find(std::string_view path) const;
  // The digest of the arrays under model/, in their order, with all floats as fp32.
  std::string weights_digest() const;
};

class NewerFormat : public Error {
 public:
  using Error::Error;
};

// Writes a checkpoint or a part. The file appears whole or not at all. The calls may come from
// different threads, one at a time.
class CheckpointWriter {
 public:
  CheckpointWriter(const Path& path, const std::string& kind);

  void add(const NamedArray& array);
  void add_link(const std::string& path, const Part& part);  // For an array that lies there.
  void add_texts(const std::map<std::string, std::string>& texts);
  std::string digest() const { return digest_.hex(); }  // Of all that was added.
  // Syncs the file, and renames it to `path`, which must be in the same folder.
  void commit(const Path& path, const Check& last_check = {});

 private:
  void under_lock(const std::function<void()>& write) const;

  Path path_;
  PendingFile pending_;
  hdf5::Handle file_;
  std::string contents_;
  Digest digest_;
};

void write_checkpoint(const Path& path, const Checkpoint& checkpoint);

// The kind of a checkpoint, which is not verified. Empty for any other file.
std::string checkpoint_kind(const Path& path);

enum class ReadMode {
  kAll,
  kModel,       // Without the arrays outside model/, which only a resume needs.
  kIndex,       // Only the texts outside groups, and the arrays' paths and parts.
  kUnverified,  // For a file that this process has just written or verified.
};

// Verifies the checksums, and leaves the arrays' values in the file. Refuses a file that is
// foreign, damaged or of a newer format.
Checkpoint read_checkpoint(const Path& path, ReadMode mode = ReadMode::kAll);

// Refuses a file that is not that part, or a name that could lead out of the folder.
Checkpoint read_part(const Path& folder, const Part& part, ReadMode mode = ReadMode::kAll);
void check_part_name(const std::string& file);
Path folder_of_parts(const Path& checkpoint);

}  // namespace lockstep::io
