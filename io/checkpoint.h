#pragma once

#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "io/file.h"
#include "ops/base/error.h"

// docs/checkpoints.md describes the file.
namespace lockstep::io {

constexpr Index kNewestFormat = 2;

// Arrays go through memory in pieces of this many values, so that none needs a second copy.
constexpr Index kArrayPiece = Index{1} << 20;

// Its values are in its own vector, in the caller's memory, or still in the file.
struct NamedArray {
  std::string path;  // Such as model/dense_1/weight.
  std::vector<Index> shape;
  std::vector<float> values;
  bool is_int8 = false;  // The file holds it so. In memory it is fp32.
  ConstFloats borrowed;
  Index file_offset = 0;
  std::function<std::vector<float>()> make;  // If set, it gives them when they are to be written.

  Index size() const {
    return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies<>());
  }
  ConstFloats in_memory() const { return values.empty() ? borrowed : values; }
};

struct Checkpoint {
  std::string kind = "training";
  std::map<std::string, std::string> texts;
  std::vector<NamedArray> arrays;
  Index format_version = 1;  // The oldest that can hold its contents.
  std::string name;          // Of the file it was read from, for messages.
  std::shared_ptr<Descriptor> file;

  const NamedArray* find(std::string_view path) const;
  // Copies an array's values from index `first` on, wherever they are.
  void read(const NamedArray& array, Index first, Floats out) const;
  std::vector<float> values_of(const NamedArray& array) const;
  // The digest of the arrays under model/, in their order.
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

// Verifies every checksum, and leaves the arrays' values in the file. Refuses a file that is
// foreign, damaged or of a newer format.
Checkpoint open_checkpoint(const Path& path);
// Loads the values of the arrays whose paths start so, and drops the other arrays.
void load_arrays(Checkpoint& checkpoint, std::string_view prefix);
// Opens it, loads the arrays under model/, and drops the others, which only a resume needs.
Checkpoint read_model(const Path& path);

}  // namespace lockstep::io
