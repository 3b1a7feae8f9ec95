#pragma once

#include <list>

#include "io/safetensors.h"

namespace lockstep::huggingface {

constexpr const char* kWeightsName = "model.safetensors";
constexpr const char* kWeightsIndexName = "model.safetensors.index.json";

// The tensors of a model's folder, which lie in one file or in those that an index lists.
class WeightFiles {
 public:
  explicit WeightFiles(const io::Path& folder);

  // The file that holds each tensor, by the tensor's name.
  const std::map<std::string, const io::Safetensors*>& tensors() const { return tensors_; }
  const io::Safetensors::Entry& entry(const std::string& name) const {
    return tensors_.at(name)->entries().at(name);
  }
  void read(const std::string& name, Index width, Range rows, Range columns, Floats out) const {
    tensors_.at(name)->read(name, width, rows, columns, out);
  }

 private:
  std::list<io::Safetensors> files_;
  std::map<std::string, const io::Safetensors*> tensors_;
};

}  // namespace lockstep::huggingface
