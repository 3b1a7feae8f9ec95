#include "src/convert/huggingface/peft.h"

#include <cmath>
#include <set>

#include "io/json.h"
#include "io/safetensors.h"
#include "io/text_file.h"
#include "src/checkpoint/adapters.h"
#include "src/convert/export.h"
#include "src/convert/huggingface/export.h"

namespace lockstep::huggingface {
namespace {

std::string module_of(const TensorPlace& place) {
  return place.name.substr(0, place.name.rfind('.'));
}

std::string key_of(const TensorPlace& place, char matrix) {
  return fmt::format("base_model.model.{}.lora_{}.weight", module_of(place), matrix);
}

std::vector<float> transposed(const std::vector<float>& values, Index rows) {
  const Index columns = std::ssize(values) / rows;
  std::vector<float> result(values.size());
  for (Index i = 0; i < std::ssize(values); ++i)
    result[i % columns * rows + i / columns] = values[i];
  return result;
}

void check_plain_lora(const nlohmann::json& config) {
  const auto check = [&](const char* name, const std::vector<nlohmann::json>& allowed) {
    const nlohmann::json& value = io::member(config, name);
    if (!value.empty() && std::ranges::count(allowed, value) == 0)
      refuse("{} is {}, and Lockstep takes only plain LoRA. Merge it with PEFT's merge_and_unload.",
             name, printable(value.dump()));
  };
  check("peft_type", {"LORA"});
  check("bias", {"none"});
  check("init_lora_weights",
        {true, false, "gaussian", "eva", "orthogonal"});  // The others change the base.
  for (const char* name : {"use_dora", "use_qalora", "lora_bias", "alpha_pattern",
                           "modules_to_save", "layer_replication", "alora_invocation_tokens",
                           "target_parameters", "trainable_token_indices"})
    check(name, {false});
}

// Short names, which other programs expect, where all modules of that name have an adapter.
std::set<std::string> target_modules(const std::vector<TensorPlace>& places,
                                     const std::set<std::string>& adapted) {
  const auto last_of = [](const std::string& name) { return name.substr(name.rfind('.') + 1); };
  std::set<std::string> partly;
  for (const TensorPlace& place : places) {
    if (!adapted.contains(module_of(place))) partly.insert(last_of(module_of(place)));
  }
  std::set<std::string> names;
  for (const std::string& name : adapted)
    names.insert(partly.contains(last_of(name)) ? name : last_of(name));
  return names;
}

}  // namespace

void merge_peft(const io::Path& folder, const Architecture& own, io::Checkpoint& checkpoint) {
  const io::Path path = folder / kAdapterConfigName;
  const nlohmann::json config =
      io::parse_json_object(io::read_whole_text(path, Index{1} << 20), path);
  const double alpha = io::blaming(path, [&] {
    check_plain_lora(config);
    return config.value("lora_alpha", 8.0);
  });
  const io::Safetensors file(folder / kAdapterWeightsName);
  std::map<std::string, io::Safetensors::Entry> left = file.entries();
  for (const TensorPlace& place : own.tensors(own.usual_prefix())) {
    const std::string a = key_of(place, 'A');
    const std::string b = key_of(place, 'B');
    if (place.rows == 0 || !left.contains(a) || !left.contains(b)) continue;
    const Index rank = left[a].shape.empty() ? 0 : left[a].shape.front();
    if (rank == 0 || left[a].shape != Shape{rank, place.rows} ||
        left[b].shape != Shape{place.columns.size(), rank})
      refuse("{} is an adapter for another model: that of {} has the shapes {} and {}.",
             folder.string(), module_of(place), format_shape(left[a].shape),
             format_shape(left[b].shape));
    const auto divisor = static_cast<double>(rank);
    io::NamedArray& matrix =
        *std::ranges::find(checkpoint.arrays, "model/" + place.parameter, &io::NamedArray::path);
    matrix = plus_low_rank(
        matrix,
        {transposed(file.read(a), rank), transposed(file.read(b), place.columns.size()),
         place.columns,
         alpha / (io::member(config, "use_rslora") == true ? std::sqrt(divisor) : divisor)});
    left.erase(a);
    left.erase(b);
  }
  if (!left.empty())
    refuse(
        "{}: the tensor {} has no place in the model. Merge the adapter with PEFT's "
        "merge_and_unload.",
        (folder / kAdapterWeightsName).string(), printable(left.begin()->first));
}

void export_peft(const io::Checkpoint& checkpoint, std::string_view type, const std::string& base,
                 const io::Path& folder) {
  const SavedModel saved = SavedModel::read_from(checkpoint);
  const AdapterSettings lora = saved.adapters();
  if (lora.rank == 0)
    refuse("{} has no adapter. Train with --lora, or use --format huggingface.", checkpoint.name);
  if (saved.task.pretrained && saved.task.pretrained->is_changed && base.empty())
    refuse(
        "this adapter does not fit the published model: an earlier stage or adapter changed the "
        "weights under it. "
        "Use --format huggingface. Or export the checkpoint of --init so, and name that folder as "
        "--base.");
  const Architecture own = architecture_of(checkpoint, saved);
  const std::vector<TensorPlace> places = own.tensors(own.usual_prefix());
  const std::string stored(type.empty() ? "F32" : type);
  std::vector<io::TensorToWrite> tensors;
  std::set<std::string> adapted;
  const auto adapters = read_adapters(checkpoint);
  for (const auto& adapter : adapters) {
    const LowRank& change = adapter.second;
    const TensorPlace& place = *std::ranges::find_if(places, [&](const TensorPlace& one) {
      return "model/" + one.parameter == adapter.first && one.columns == change.columns;
    });
    const auto add = [&](char matrix, const std::vector<float>& values, Index rows) {
      const std::string key = key_of(place, matrix);
      tensors.push_back(
          {key, stored, {std::ssize(values) / rows, rows}, [&values, rows, key, stored] {
             return checked_for(stored, transposed(values, rows), key);
           }});
    };
    add('A', change.a, place.rows);
    add('B', change.b, lora.rank);
    adapted.insert(module_of(place));
  }
  const nlohmann::json config{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base.empty() ? nlohmann::json() : nlohmann::json(base)},
      {"r", lora.rank},
      {"lora_alpha", lora.alpha},
      {"lora_dropout", 0.0},
      {"bias", "none"},
      {"fan_in_fan_out", own.family.is_gpt2},
      {"inference_mode", true},
      {"target_modules", target_modules(places, adapted)}};
  make_export_folder(folder);
  io::write_safetensors(folder / kAdapterWeightsName, tensors);
  io::replace_file(folder / kAdapterConfigName,
                   config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

}  // namespace lockstep::huggingface
