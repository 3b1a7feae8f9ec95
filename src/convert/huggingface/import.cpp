#include "src/convert/huggingface/import.h"

#include "io/json.h"
#include "io/text_file.h"
#include "src/checkpoint/saved_model.h"
#include "src/convert/huggingface/config.h"
#include "src/convert/huggingface/peft.h"
#include "src/convert/huggingface/resnet.h"
#include "src/convert/huggingface/weight_files.h"
#include "src/data/tokenizer/tokenizer.h"
#include "src/job/shared_errors.h"

namespace lockstep::huggingface {
namespace {

constexpr Index kLargestConfig = Index{1} << 20;
// What eval and fine-tuning take unless they are told otherwise. Memory grows with it.
constexpr Index kUsualContext = 512;

// Older versions of transformers saved these constants among the weights.
bool is_constant(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

// `second` is a matrix.
bool are_equal(const WeightFiles& weights, const std::string& first, const std::string& second) {
  const Shape& shape = weights.entry(second).shape;
  bool equal = weights.entry(first).shape == shape;
  for_each_piece(equal ? shape[0] : 0, ceil_div(io::kArrayPiece, shape[1]), [&](Range rows) {
    const auto read = [&](const std::string& name) {
      std::vector<float> values(rows.size() * shape[1]);
      weights.read(name, shape[1], rows, {0, shape[1]}, values);
      return values;
    };
    equal &= read(first) == read(second);
  });
  return equal;
}

std::vector<TensorPlace> match_tensors(const Architecture& own, WeightFiles& weights) {
  const bool is_bare = weights.tensors().contains(own.tensors("").front().name);
  std::vector<TensorPlace> places = own.tensors(is_bare ? "" : own.usual_prefix());
  // Of two tied tensors, either may be the one that was saved.
  if (own.is_tied && weights.tensors().contains(kHeadName))
    weights.add_alias(places.front().name, kHeadName);
  std::map<std::string, WeightFiles::Stored> left = weights.tensors();
  for (const TensorPlace& place : places) {
    if (left.erase(place.name) == 0)
      refuse("it lacks the tensor {}, which {} calls for.", place.name, kConfigName);
    if (const Shape& shape = weights.entry(place.name).shape; shape != place.shape())
      refuse("the tensor {} has the shape {}, and {} calls for {}.", place.name,
             format_shape(shape), kConfigName, format_shape(place.shape()));
  }
  if (left.erase(kHeadName) > 0 && !are_equal(weights, kHeadName, places.front().name))
    refuse("tie_word_embeddings is true, but the tensor {} differs from {}.", kHeadName,
           places.front().name);
  for (const auto& entry : left) {
    if (!is_constant(entry.first))
      refuse("the tensor {} has no place in the model of {}.", printable(entry.first), kConfigName);
  }
  return places;
}

// Fills some whole rows of a parameter from its tensors. A vector is one row.
void assemble(const std::vector<TensorPlace>& places, Index width, Range rows,
              const WeightFiles& weights, Floats out) {
  std::vector<float> theirs;
  for (TensorPlace place : places) {
    const Range all{0, place.columns.size()};
    theirs.resize(rows.size() * all.size());
    place.is_transposed ? weights.read(place.name, place.rows, all, rows, theirs)
                        : weights.read(place.name, all.size(), rows, all, theirs);
    place.rows = rows.size();
    place.for_each_value(width, [&](Index from, Index to) {
      out[to] = place.offset == 0 ? theirs[from] : theirs[from] + place.offset;
    });
  }
}

// It is read from the tensors a few rows at a time, and keeps their 16 bits if they have no more.
io::NamedArray array_for(const Parameter& parameter, std::vector<TensorPlace> places,
                         const WeightFiles& weights) {
  std::erase_if(places,
                [&](const TensorPlace& place) { return place.parameter != parameter.name; });
  const auto all_are = [&](std::string_view type) {
    return !places.empty() && std::ranges::all_of(places, [&](const TensorPlace& place) {
      return weights.entry(place.name).type == type && place.offset == 0;
    });
  };
  const Index width = parameter.shape.back();
  return {.path = "model/" + parameter.name,
          .shape = parameter.shape,
          .type = all_are("BF16")  ? DType::kBf16
                  : all_are("F16") ? DType::kFp16
                                   : DType::kFp32,
          .source = [&weights, places, width](Index first, Floats out) {
            const Range rows{first / width, ceil_div(first + std::ssize(out), width)};
            std::vector<float> values(rows.size() * width);
            assemble(places, width, rows, weights, values);
            std::copy_n(&values[first % width], out.size(), out.begin());
          }};
}

// The later file has the say, as in transformers.
std::vector<Index> stop_tokens_in(const TextFiles& files, const io::Path& folder,
                                  Index vocabulary) {
  std::vector<Index> tokens;
  for (const auto& [name, text] : files) {
    const nlohmann::json json = io::parse_json_object(text, (folder / name).string());
    const nlohmann::json& ids = io::member(json, "eos_token_id");
    if (!ids.is_null()) tokens.clear();
    for (const nlohmann::json& id : ids) {
      if (id.is_number_unsigned() && id.get<std::uint64_t>() < static_cast<size_t>(vocabulary))
        tokens.push_back(id.get<Index>());
    }
  }
  return tokens;
}

std::shared_ptr<const Vocabulary> vocabulary_for(const io::Path& folder, Index size) {
  try {
    return std::make_shared<Vocabulary>(
        exists(folder / kTokenizerFiles.front()) ? Tokenizer::read(folder, size) : nullptr,
        std::vector<Index>(size));
  } catch (const Error& error) {
    refuse("{} Without its tokenizer.json, the folder imports as a model of token ids.",
           error.what());
  }
}

}  // namespace

void import_folder(const Job& job, const io::Path& given, const io::Path& base,
                   const io::Path& out) {
  const bool has_adapter = exists(given / kAdapterConfigName);
  if (!base.empty() && !has_adapter)
    refuse("--base is for an adapter, and {} has no {}.", given.string(), kAdapterConfigName);
  const io::Path folder = base.empty() ? given : base;
  const io::Path config_path = folder / kConfigName;
  if (has_adapter && base.empty() && !exists(config_path))
    refuse("{} holds an adapter alone. Give the folder of its model as --base.", folder.string());
  if (!exists(config_path))
    refuse("{} is not the folder of a Hugging Face model: it has no {}.", folder.string(),
           kConfigName);
  Pretrained pretrained;
  for (const char* name : {kConfigName, kGenerationConfigName}) {
    if (exists(folder / name))
      pretrained.files[name] = io::read_whole_text(folder / name, kLargestConfig);
  }
  const nlohmann::json config = io::parse_json_object(pretrained.files[kConfigName], config_path);
  if (describes_image_model(config)) {
    if (has_adapter) refuse("{}: merge a ResNet's adapter in PEFT first.", given.string());
    return import_resnet(job, folder, config, out);
  }
  const Architecture own = io::blaming(config_path, [&] { return architecture_in(config); });
  WeightFiles weights(folder);
  const std::vector<TensorPlace> places =
      io::blaming(folder, [&] { return match_tensors(own, weights); });
  for (const TensorPlace& place : places)
    pretrained.types[place.name] = has_adapter ? "F32" : weights.entry(place.name).type;
  pretrained.longest_context = own.context;
  pretrained.is_changed = has_adapter;
  pretrained.stop_tokens = stop_tokens_in(pretrained.files, folder, own.vocabulary);

  SavedModel saved{
      .task = {.input = {std::min(own.context, kUsualContext)},
               .outputs = own.vocabulary,
               .vocabulary = vocabulary_for(
                   exists(given / kTokenizerFiles.front()) ? given : folder, own.vocabulary),
               .pretrained = std::make_shared<Pretrained>(std::move(pretrained))},
      .evaluation_block = 2};
  const Model model =
      io::blaming(config_path, [&] { return saved.task.build_model(own.canonical_spec()); });
  saved.settings = {{"model", model.canonical_spec()},
                    {"loss", "softmax"},
                    {"precision", "fp32"},
                    {"documents", "apart"}};
  io::Checkpoint checkpoint{.kind = "weights"};
  for (const Parameter* parameter : model.parameters().all())
    checkpoint.arrays.push_back(array_for(*parameter, places, weights));
  if (has_adapter) merge_peft(given, own, checkpoint);
  saved.write_to(checkpoint);
  io::write_checkpoint(out, checkpoint);

  say(job, "model: " + model.canonical_spec());
  if (has_adapter)
    note(job, fmt::format("the adapter in {} is merged into the weights.", given.string()));
  if (!saved.task.vocabulary->tokenizer())
    note(job, "the folder has no tokenizer.json, so the model takes and gives token ids.");
  for (const char* name : {"resid_pdrop", "embd_pdrop", "attn_pdrop", "attention_dropout"}) {
    if (const nlohmann::json& rate = io::member(config, name); !rate.is_number() || rate == 0)
      continue;
    note(job, fmt::format("{} asks for dropout, and the checkpoint has none.", kConfigName));
    break;
  }
  print_out("wrote {}: {}, for a context of up to {}\n", out.string(),
            count_of(model.parameters().count(), "parameter"), count_of(own.context, "token"));
}

}  // namespace lockstep::huggingface
