#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/file.h"
#include "ops/base/error.h"

// docs/checkpoints.md describes the file.
namespace lockstep::io {

constexpr Index kFormatVersion = 1;

struct NamedArray {
  std::string path;  // model/dense_1/weight
  std::vector<Index> shape;
  std::vector<float> values;
  bool is_int8 = false;  // In the file.
};

struct Checkpoint {
  std::string kind = "training";
  std::map<std::string, std::string> texts;
  std::vector<NamedArray> arrays;
  Index format_version = kFormatVersion;
  std::string name;  // Of the file it was read from, for messages.

  const NamedArray* find(std::string_view path) const;
  bool has_folder(const std::string& path) const;
  // Over the arrays under model/, in order.
  std::string weights_digest() const;
};

class NewerFormat : public Error {
 public:
  using Error::Error;
};

// The file appears whole or not at all.
void write_checkpoint(const Path& path, const Checkpoint& checkpoint, const Check& last_check = {});

// Verifies every checksum. Refuses a file that is foreign, damaged or of a newer format.
Checkpoint read_checkpoint(const Path& path);

}  // namespace lockstep::io
