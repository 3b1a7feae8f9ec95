#include "src/convert/huggingface/weight_files.h"

#include <boost/algorithm/string/erase.hpp>
#include <set>

#include "io/json.h"
#include "io/text_file.h"

namespace lockstep::huggingface {
namespace {

std::set<std::string> weight_file_names(const io::Path& folder) {
  if (exists(folder / kWeightsName)) return {kWeightsName};
  const io::Path index = folder / kWeightsIndexName;
  if (!exists(index)) {
    for (const char* pickle : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
      if (exists(folder / pickle))
        refuse(
            "{} has only {}. A pickle can run any code, so Lockstep never opens one. Download "
            "{}, or write it with save_pretrained.",
            folder.string(), pickle, kWeightsName);
    }
    refuse("{} has neither {} nor {}.", folder.string(), kWeightsName, kWeightsIndexName);
  }
  const nlohmann::json json =
      io::parse_json_object(io::read_whole_text(index, Index{16} << 20), index.string());
  return io::blaming(index.string(), [&] {
    std::set<std::string> names;
    for (const nlohmann::json& file : json.at("weight_map")) {
      const io::Path name = *names.insert(file.get<std::string>()).first;
      if (name.has_parent_path() || name.extension() != ".safetensors")
        refuse("{} is not the name of a safetensors file in its folder.", printable(file.dump()));
    }
    return names;
  });
}

std::string unwrapped(std::string name) {
  for (const char* wrapper : {"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."})
    boost::erase_all(name, wrapper);
  return name;
}

// What stands before the model's own names, if it was saved as a part of another module.
std::string outer_prefix(const std::list<io::Safetensors>& files) {
  for (const io::Safetensors& file : files) {
    for (const auto& entry : file.entries()) {
      const std::string name = unwrapped(entry.first);
      for (const char* first : {"model.layers.0.", "transformer.h.0."}) {
        if (const size_t at = name.find(first); at != std::string::npos) return name.substr(0, at);
      }
    }
  }
  return "";
}

}  // namespace

WeightFiles::WeightFiles(const io::Path& folder) {
  for (const std::string& name : weight_file_names(folder)) files_.emplace_back(folder / name);
  const std::string prefix = outer_prefix(files_);
  for (const io::Safetensors& file : files_) {
    for (const auto& entry : file.entries()) {
      const std::string name = unwrapped(entry.first);
      if (!tensors_
               .emplace(name.substr(name.starts_with(prefix) ? prefix.size() : 0),
                        Stored{&file, entry.first})
               .second)
        refuse("{} has the tensor {} in two files.", folder.string(), printable(entry.first));
    }
  }
}

}  // namespace lockstep::huggingface
