#pragma once

#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "io/file.h"
#include "ops/base/error.h"
#include "ops/tensor.h"

// docs/checkpoints.md describes the file.
namespace lockstep::io {

constexpr Index kNewestFormat = 3;

// Arrays go through memory in pieces of this many values, so that none needs a second copy.
constexpr Index kArrayPiece = Index{1} << 20;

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

  Index size() const {
    return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies<>());
  }
  void read(Index first, Floats out) const;
  std::vector<float> read_all() const;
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

// The file appears whole or not at all.
void write_checkpoint(const Path& path, const Checkpoint& checkpoint, const Check& last_check = {});

// The kind of a checkpoint, which is not verified. Empty for any other file.
std::string checkpoint_kind(const Path& path);

enum class ReadMode {
  kAll,
  kModel,       // Without the arrays outside model/, which only a resume needs.
  kUnverified,  // For a file that this process has just written or verified.
};

// Verifies the checksums, and leaves the arrays' values in the file. Refuses a file that is
// foreign, damaged or of a newer format.
Checkpoint read_checkpoint(const Path& path, ReadMode mode = ReadMode::kAll);

}  // namespace lockstep::io
