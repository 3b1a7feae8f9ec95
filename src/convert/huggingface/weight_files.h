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

  struct Stored {
    const io::Safetensors* file;
    std::string name;
  };

  // By their names without what wrappers such as torch.compile and DDP add.
  const std::map<std::string, Stored>& tensors() const { return tensors_; }
  const io::Safetensors::Entry& entry(const std::string& name) const {
    const Stored& stored = tensors_.at(name);
    return stored.file->entries().at(stored.name);
  }
  void read(const std::string& name, Index width, Range rows, Range columns, Floats out) const {
    const Stored& stored = tensors_.at(name);
    stored.file->read(stored.name, width, rows, columns, out);
  }
  void add_alias(const std::string& name, const std::string& of) {
    tensors_.emplace(name, tensors_.at(of));
  }

 private:
  std::list<io::Safetensors> files_;
  std::map<std::string, Stored> tensors_;
};

}  // namespace lockstep::huggingface
