#pragma once

#include <map>
#include <vector>

#include "io/file.h"

// A safetensors file has the length of a JSON header in 8 bytes, that header, and then the values.
namespace lockstep::io {

class Safetensors {
 public:
  struct Entry {
    std::string type;  // Such as BF16.
    std::vector<Index> shape;
    Range bytes;  // In the file.
  };

  // Checks the header against the file's size, and reads no values.
  explicit Safetensors(const Path& path);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  // Converts a tensor to fp32. Refuses one that is not of floats, or not finite.
  std::vector<float> read(const std::string& name) const;
  // The same for a block of a tensor whose rows have `width` values.
  void read(const std::string& name, Index width, Range rows, Range columns, Floats out) const;

 private:
  std::string name_;
  Mapping file_;
  std::map<std::string, Entry> entries_;
};

struct TensorToWrite {
  std::string name;
  std::string type;  // F64, F32, F16 or BF16.
  std::vector<Index> shape;
  std::function<std::vector<float>()> values;  // Called when its turn comes.
};

// The file appears whole or not at all.
void write_safetensors(const Path& path, const std::vector<TensorToWrite>& tensors,
                       std::map<std::string, std::string> metadata = {});

// Whether write_safetensors wrote the file.
bool is_our_safetensors(const Path& path);

}  // namespace lockstep::io
