#include "src/convert/huggingface/export.h"

#include "io/json.h"
#include "src/convert/export.h"
#include "src/convert/huggingface/config.h"
#include "src/convert/huggingface/tokenizer_files.h"
#include "src/convert/huggingface/weight_files.h"

namespace lockstep::huggingface {
namespace {

// The config that came with the model, if it still describes it.
std::optional<nlohmann::json> original_config(const SavedModel& saved) {
  const Task& task = saved.task;
  if (!task.pretrained || !task.pretrained->files.contains(kConfigName)) return {};
  nlohmann::json config =
      io::parse_json_object(task.pretrained->files.at(kConfigName), kConfigName);
  try {
    architecture_in(config).check_describes(saved.model());
  } catch (const Error&) {
    return {};
  }
  return config;
}

nlohmann::json new_config(const Vocabulary& vocabulary, const Architecture& own) {
  nlohmann::json config = config_of(own);
  config["bos_token_id"] = config["eos_token_id"] = nullptr;
  const auto& tokenizer = vocabulary.tokenizer();
  if (!tokenizer) return config;
  if (const std::optional<TokenId> end = tokenizer->end_of_text())
    config["bos_token_id"] = config["eos_token_id"] = *end;
  if (!tokenizer->opening().empty()) config["bos_token_id"] = tokenizer->opening().front();
  return config;
}

std::vector<float> extract(const io::Checkpoint& checkpoint, const TensorPlace& place) {
  const io::NamedArray* array = checkpoint.find("model/" + place.parameter);
  if (array == nullptr) return std::vector<float>(size_of(place.shape()));  // A bias that we lack.
  std::vector<float> ours = array->read_all();
  for (float& value : place.offset != 0 ? Floats(ours) : Floats()) value -= place.offset;
  if (!place.is_transposed && place.shape() == array->shape) return ours;
  std::vector<float> theirs(size_of(place.shape()));
  place.for_each_value(array->shape.back(), [&](Index to, Index from) { theirs[to] = ours[from]; });
  return theirs;
}

std::vector<io::TensorToWrite> tensors_of(const io::Checkpoint& checkpoint, const SavedModel& saved,
                                          const Architecture& own, std::string_view wanted) {
  const Task& task = saved.task;
  const std::map<std::string, std::string> imported =
      task.pretrained ? task.pretrained->types : std::map<std::string, std::string>();
  const bool is_bare = imported.contains(own.tensors("").front().name);
  std::vector<io::TensorToWrite> tensors;
  for (const TensorPlace& place : own.tensors(is_bare ? "" : own.usual_prefix())) {
    std::string type(wanted.empty() ? "F32" : wanted);
    if (wanted.empty() && checkpoint.kind == "weights" && !saved.settings.contains("seed") &&
        imported.contains(place.name)) {
      type = imported.at(place.name);
      // transformers takes 8-bit floats only from a quantizer, and bf16 holds all their values.
      if (std::ranges::count(kTorchTypes, type, &Named<std::string_view>::value) == 0)
        type = "BF16";
    }
    tensors.push_back({place.name, type, place.shape(), [&checkpoint, place, type] {
                         return checked_for(type, extract(checkpoint, place), place.name);
                       }});
  }
  return tensors;
}

}  // namespace

Architecture architecture_of(const io::Checkpoint& checkpoint, const SavedModel& saved) {
  const Task& task = saved.task;
  if (const std::optional<nlohmann::json> config = original_config(saved))
    return architecture_in(*config);
  try {
    if (!task.vocabulary)
      refuse("it is no language model. --format onnx takes those of pictures, arrays and tables.");
    const Model model = saved.model();
    // Its way through a config leaves only what the family can say.
    Architecture own = architecture_in(config_of(Architecture::guess(
        model, task.pretrained ? task.pretrained->longest_context : task.input.front())));
    own.check_describes(model);
    return own;
  } catch (const Error& error) {
    refuse("{} is of no family that Lockstep can export: {} --format safetensors takes any model.",
           checkpoint.name, error.what());
  }
}

void make_export_folder(const io::Path& folder) {
  std::error_code error;
  create_directories(folder, error);
  if (error) refuse("--out: cannot make the folder {}: {}.", folder.string(), error.message());
}

void check_export_folder(const io::Path& folder, const char* weights) {
  if (folder.empty()) refuse("--out is needed.");
  if (!exists(folder) || io::is_our_safetensors(folder / weights)) return;
  if (!is_directory(folder)) refuse("--out: {} is not a folder.", folder.string());
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with('.'))
      refuse("--out: {} holds {}, and is not an export from Lockstep. Choose another folder.",
             folder.string(), printable(entry.path().filename().string()));
  }
}

std::vector<std::string> export_folder(const io::Checkpoint& checkpoint, std::string_view type,
                                       const io::Path& folder) {
  const SavedModel saved = SavedModel::read_from(checkpoint);
  const Task& task = saved.task;
  const Architecture own = architecture_of(checkpoint, saved);
  const std::vector<io::TensorToWrite> tensors = tensors_of(checkpoint, saved, own, type);
  const std::optional<nlohmann::json> original = original_config(saved);
  TextFiles files = tokenizer_files_for(*task.vocabulary, original.has_value());
  std::vector<std::string> notes;
  if (files.empty())
    notes.emplace_back("the model takes token ids, so there is no tokenizer to export.");
  nlohmann::json config = original.value_or(new_config(*task.vocabulary, own));
  config["architectures"] = config_of(own)["architectures"];
  config.erase("auto_map");  // It names code that was left behind.
  config[config.contains("dtype") ? "dtype" : "torch_dtype"] =
      name_in(kTorchTypes, tensors.front().type);
  if (config.contains("torch_dtype") && config.contains("dtype"))
    config["torch_dtype"] = config["dtype"];
  files[kConfigName] = config.dump(2) + "\n";
  if (original && task.pretrained->files.contains(kGenerationConfigName))
    files[kGenerationConfigName] = task.pretrained->files.at(kGenerationConfigName);

  make_export_folder(folder);
  // The weights go first, since they mark the folder as ours if the export is cut off.
  io::write_safetensors(folder / kWeightsName, tensors);
  std::vector<const char*> names{kGenerationConfigName, kConfigName};
  names.insert(names.begin(), kTokenizerFiles.begin(), kTokenizerFiles.end());
  for (const char* name : names) {
    if (files.contains(name)) {
      io::replace_file(folder / name, files[name]);
    } else {
      std::filesystem::remove(folder / name);  // An earlier export's would be read as this one's.
    }
  }
  return notes;
}

}  // namespace lockstep::huggingface
