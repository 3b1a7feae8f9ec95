#include "src/checkpoint/saved_model.h"

#include "io/json.h"
#include "src/checkpoint/restore.h"
#include "src/checkpoint/saved_json.h"
#include "src/data/table_settings.h"
#include "src/data/tokenizer/tokenizer.h"
#include "src/model/passes/int8.h"

namespace lockstep {
namespace {

constexpr std::array<Named<ByteScale>, 3> kByteScales{{{"none", ByteScale::kNone},
                                                       {"divided", ByteScale::kDivided},
                                                       {"as stored", ByteScale::kUndivided}}};

Json columns_json(const std::vector<Column>& columns) {
  Json all = Json::array();
  for (const Column& column : columns) {
    all.push_back(
        column.is_text
            ? Json{{"name", column.name}, {"categories", column.categories}}
            : Json{{"name", column.name}, {"mean", column.mean}, {"deviation", column.deviation}});
    if (column.is_text) all.back()["by_value"] = column.goes_by_value;
    if (column.format.origin != 0) all.back()["origin"] = column.format.origin;
    if (column.format.is_date) all.back()["dates"] = name_in(kDateOrders, column.format.order);
  }
  return all;
}

std::vector<Column> columns_in(const Json& all) {
  std::vector<Column> columns;
  for (const Json& json : all) {
    columns.push_back({json.at("name"),
                       json.contains("categories"),
                       json.value("categories", std::vector<std::string>()),
                       json.value("mean", 0.0),
                       json.value("deviation", 1.0),
                       {json.contains("dates"), value_in(kDateOrders, json.value("dates", "auto")),
                        json.value("origin", 0.0)}});
    columns.back().goes_by_value = json.value("by_value", false);
  }
  return columns;
}

std::shared_ptr<const Schema> schema_in(const Json& json, const Task& task) {
  const Schema schema{columns_in(json.at("features")), columns_in(json.at("targets"))};
  const bool classes = task.loss == LossKind::kSoftmax;
  if (task.input != Shape{schema.inputs()} || schema.outputs(task.loss) != task.outputs ||
      (classes && (schema.targets.size() != 1 || !schema.targets[0].is_text)))
    refuse("its columns do not fit its data.");
  return std::make_shared<Schema>(schema);
}

constexpr std::string_view kTokenizerFolder = "tokenizer/";
constexpr std::string_view kPretrainedFolder = "huggingface/";

TextFiles texts_under(const io::Checkpoint& checkpoint, std::string_view folder) {
  TextFiles files;
  for (const auto& [name, text] : checkpoint.texts) {
    if (name.starts_with(folder)) files[name.substr(folder.size())] = text;
  }
  return files;
}

void put_files(io::Checkpoint& checkpoint, std::string_view folder, const TextFiles& files) {
  for (const auto& [name, text] : files) checkpoint.texts[std::string(folder) + name] = text;
}

std::shared_ptr<const Vocabulary> vocabulary_in(const io::Checkpoint& checkpoint) {
  const Json json = json_in(checkpoint, "vocabulary");
  if (TextFiles files = texts_under(checkpoint, kTokenizerFolder); !files.empty())
    return std::make_shared<Vocabulary>(
        std::make_shared<Tokenizer>(std::move(files), "its tokenizer",
                                    std::ssize(json.at("counts"))),
        json.at("counts").get<std::vector<Index>>());
  return std::make_shared<Vocabulary>(value_in(kTokenKinds, json.at("tokens").get<std::string>()),
                                      json.at("words"), json.at("counts"));
}

std::shared_ptr<const Pretrained> pretrained_in(const io::Checkpoint& checkpoint,
                                                const Task& task) {
  const Json json = json_in(checkpoint, "pretrained");
  Pretrained pretrained{.longest_context = count_in(json.at("longest_context"), task.input.front()),
                        .files = texts_under(checkpoint, kPretrainedFolder),
                        .types = json.at("types"),
                        .is_changed = json.value("changed", false)};
  for (const Json& token : json.at("stop_tokens"))
    pretrained.stop_tokens.push_back(count_in(token, 0, task.outputs - 1));
  return std::make_shared<Pretrained>(std::move(pretrained));
}

SavedModel parse_saved_model(const io::Checkpoint& checkpoint) {
  SavedModel saved{.is_int8 = checkpoint.kind == "int8"};
  json_in(checkpoint, "settings").get_to(saved.settings);
  if (!saved.settings.contains("model") || !saved.settings.contains("loss") ||
      !saved.settings.contains("precision"))
    refuse("its settings lack the model.");
  const Json data = json_in(checkpoint, "data");
  Task& task = saved.task = {
      value_in(kLosses, saved.settings.at("loss")), {}, count_in(data.at("outputs"), 1)};
  for (const Json& extent : data.at("input_shape")) task.input.push_back(count_in(extent, 1));
  if (task.input.empty()) refuse("its input has no shape.");
  task.crops = data.value("crops", false);
  task.classes = data.value("classes", std::vector<std::string>());
  task.centre_share = data.value("centre_share", 1.0);
  task.scaling = {value_in(kScalings, data.value("scaling", "own")), data.value("bicubic", false)};
  if ((task.scaling.is_published() && task.input.size() < 2) ||
      std::ssize(task.classes) > std::max<Index>(2, task.outputs) ||
      !(task.centre_share >= 0.5 && task.centre_share <= 1))
    refuse("what it says of its pictures does not fit its data.");
  task.byte_scale = value_in(kByteScales, data.value("bytes", "none"));
  task.largest_input = data.value("largest_input", 0.0);
  task.channels_first = data.value("channels_first", false);
  task.arrays = {!saved.setting("raw-values").empty(), !saved.setting("stored-axes").empty(),
                 !saved.setting("pixel-labels").empty()};
  if (saved.settings.contains("transparency"))
    task.transparency = value_in(kTransparencies, saved.setting("transparency"));
  for (const Json& stage : data.value("trained_on", Json::array()))
    saved.trained_on.push_back(
        {{stage.at("share"), stage.at("takes_ends"), stage.value("by", std::uint64_t{0})},
         stage.at("witnesses")});
  if (data.contains("mean")) task.normalization = {data.at("mean"), data.at("deviation")};
  if (task.normalization.mean.size() != task.normalization.deviation.size())
    refuse("its normalisation does not fit its data.");
  if (checkpoint.texts.contains("vocabulary")) {
    task.vocabulary = vocabulary_in(checkpoint);
    if (task.vocabulary->size() != task.outputs) refuse("its vocabulary does not fit its data.");
  }
  if (checkpoint.texts.contains("pretrained")) task.pretrained = pretrained_in(checkpoint, task);
  if (checkpoint.texts.contains("columns"))
    task.schema = schema_in(json_in(checkpoint, "columns"), task);
  const Shape output = task.build_model(saved.settings.at("model")).output_shape();
  if ((task.vocabulary ? output.back() : size_of(output)) !=
      (is_tree(task.loss) ? 1 : task.outputs))
    refuse("its model does not fit its data.");
  saved.evaluation_block = count_in(data.at("evaluation_block"), 1);
  return saved;
}

}  // namespace

Json parse_json(std::string_view text) {
  io::check_json_limits(text, std::ssize(text));  // A vocabulary may be of any size.
  return Json::parse(text);
}

Json json_in(const io::Checkpoint& checkpoint, const std::string& name) {
  if (!checkpoint.texts.contains(name)) refuse("it has no /{}.", name);
  return parse_json(checkpoint.texts.at(name));
}

void put_json(io::Checkpoint& checkpoint, const std::string& name, const Json& json) {
  checkpoint.texts[name] = json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

AdapterSettings SavedModel::adapters() const {
  if (setting("lora").empty()) return {};
  const std::string layers = setting("lora-layers");
  return {cli::parse_whole(setting("lora"), 1, 4096),
          cli::parse_number(setting("lora-alpha"), cli::kPositive),
          layers.empty() ? std::vector<std::string>() : split(layers, ',')};
}

Model SavedModel::model() const {
  Model model = Task(task).build_model(settings.at("model"));
  model.add_adapters(adapters());
  // Between int8 layers the values are fp32, however the model was trained.
  if (!is_int8) model.set_precision(value_in(kPrecisions, settings.at("precision")));
  return model;
}

Model SavedModel::frozen_model(const io::Checkpoint& checkpoint) const {
  Model frozen = model();
  check_holds(checkpoint, frozen.parameters().state_dict());
  for (Node& node : frozen.nodes()) {
    const io::NamedArray* weight = checkpoint.find("model/" + node.name + "/weight");
    if (weight == nullptr || !weight->is_int8 || node.canonical_spec.empty()) continue;
    if (!is_quantizable(node))
      refuse("{} is damaged: {} cannot have such int8 codes.", checkpoint.name, node.name);
    use_int8(node);
  }
  frozen.freeze_all();
  take_stored_types(frozen.parameters(), checkpoint);
  return frozen;
}

void SavedModel::write_to(io::Checkpoint& checkpoint) const {
  put_json(checkpoint, "settings", settings);
  Json data{{"input_shape", task.input},
            {"outputs", task.outputs},
            {"evaluation_block", evaluation_block}};
  if (task.crops) data["crops"] = true;
  if (!task.classes.empty())
    data.update({{"classes", task.classes}, {"centre_share", task.centre_share}});
  if (task.scaling.is_published())
    data.update(
        {{"scaling", name_in(kScalings, task.scaling.way)}, {"bicubic", task.scaling.is_bicubic}});
  if (task.channels_first) data["channels_first"] = true;
  data["bytes"] = name_in(kByteScales, task.byte_scale);
  if (!task.normalization.mean.empty())
    data.update({{"mean", task.normalization.mean}, {"deviation", task.normalization.deviation}});
  if (task.largest_input > 0) data["largest_input"] = task.largest_input;
  for (const auto& [rule, witnesses] : trained_on)
    data["trained_on"].push_back({{"share", rule.share},
                                  {"takes_ends", rule.takes_ends},
                                  {"by", rule.by},
                                  {"witnesses", witnesses}});
  put_json(checkpoint, "data", data);
  if (const auto& vocabulary = task.vocabulary) {
    put_json(checkpoint, "vocabulary",
             {{"tokens", name_in(kTokenKinds, vocabulary->kind())},
              {"words", vocabulary->words()},
              {"counts", vocabulary->counts()}});
    if (vocabulary->tokenizer())
      put_files(checkpoint, kTokenizerFolder, vocabulary->tokenizer()->files());
  }
  if (const auto& pretrained = task.pretrained) {
    put_json(checkpoint, "pretrained",
             {{"longest_context", pretrained->longest_context},
              {"stop_tokens", pretrained->stop_tokens},
              {"types", pretrained->types},
              {"changed", pretrained->is_changed}});
    put_files(checkpoint, kPretrainedFolder, pretrained->files);
  }
  if (const auto& schema = task.schema)
    put_json(
        checkpoint, "columns",
        {{"features", columns_json(schema->features)}, {"targets", columns_json(schema->targets)}});
}

SavedModel SavedModel::read_from(const io::Checkpoint& checkpoint) {
  if (checkpoint.kind == "worker" || checkpoint.kind == "part")
    refuse("{} holds only a part of a checkpoint. Name a checkpoint in the folder above.",
           checkpoint.name);
  if (checkpoint.kind != "training" && checkpoint.kind != "weights" && checkpoint.kind != "int8") {
    refuse(R"({} is damaged, or from a newer Lockstep: its kind is "{}".)", checkpoint.name,
           printable(checkpoint.kind));
  }
  return unless_damaged(checkpoint, [&] { return parse_saved_model(checkpoint); });
}

}  // namespace lockstep
