#include "src/checkpoint/saved_model.h"

#include "src/checkpoint/saved_json.h"
#include "src/data/table_settings.h"

namespace lockstep {
namespace {

constexpr std::array<Named<ByteScale>, 3> kByteScales{{{"none", ByteScale::kNone},
                                                       {"divided", ByteScale::kDivided},
                                                       {"as stored", ByteScale::kAsStored}}};

Json columns_json(const std::vector<Column>& columns) {
  Json all = Json::array();
  for (const Column& column : columns) {
    all.push_back(
        column.is_text
            ? Json{{"name", column.name}, {"categories", column.categories}}
            : Json{{"name", column.name}, {"mean", column.mean}, {"deviation", column.deviation}});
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
  task.byte_scale = value_in(kByteScales, data.value("bytes", "none"));
  task.channels_first = data.value("channels_first", false);
  task.as_stored = data.value("as_stored", checkpoint.kind != "weights");
  task.converts = checkpoint.format_version > 1;
  if (data.contains("mean")) task.normalization = {data.at("mean"), data.at("deviation")};
  if (task.normalization.mean.size() != task.normalization.deviation.size())
    refuse("its normalisation does not fit its data.");
  if (checkpoint.texts.contains("vocabulary")) {
    const Json vocabulary = json_in(checkpoint, "vocabulary");
    task.vocabulary = std::make_shared<Vocabulary>(
        value_in(kTokenKinds, vocabulary.at("tokens").get<std::string>()), vocabulary.at("words"),
        vocabulary.at("counts"));
    if (task.vocabulary->size() != task.outputs) refuse("its vocabulary does not fit its data.");
  }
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

// The parser's own callback could count the levels, but it makes an array of objects quadratic.
Json parse_json(std::string_view text) {
  constexpr int kDeepestJson = 64;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      depth += text[i] == '[' || text[i] == '{' ? 1 : text[i] == ']' || text[i] == '}' ? -1 : 0;
    }
    if (depth > kDeepestJson)
      refuse("its JSON is nested beyond the limit of {} levels.", kDeepestJson);
  }
  return Json::parse(text);
}

Json json_in(const io::Checkpoint& checkpoint, const std::string& name) {
  if (!checkpoint.texts.contains(name)) refuse("it has no /{}.", name);
  return parse_json(checkpoint.texts.at(name));
}

void put_json(io::Checkpoint& checkpoint, const std::string& name, const Json& json) {
  checkpoint.texts[name] = json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Model SavedModel::model() const {
  Model model = Task(task).build_model(settings.at("model"));
  // Between int8 layers the values are fp32, however the model was trained.
  if (!is_int8) model.set_precision(value_in(kPrecisions, settings.at("precision")));
  return model;
}

void SavedModel::write_to(io::Checkpoint& checkpoint) const {
  put_json(checkpoint, "settings", settings);
  Json data{{"input_shape", task.input},
            {"outputs", task.outputs},
            {"evaluation_block", evaluation_block}};
  if (task.crops) data["crops"] = true;
  if (task.channels_first) data["channels_first"] = true;
  data.update({{"bytes", name_in(kByteScales, task.byte_scale)}, {"as_stored", task.as_stored}});
  checkpoint.format_version = task.converts ? 2 : 1;
  if (!task.normalization.mean.empty())
    data.update({{"mean", task.normalization.mean}, {"deviation", task.normalization.deviation}});
  put_json(checkpoint, "data", data);
  if (const auto& vocabulary = task.vocabulary) {
    put_json(checkpoint, "vocabulary",
             {{"tokens", name_in(kTokenKinds, vocabulary->kind())},
              {"words", vocabulary->words()},
              {"counts", vocabulary->counts()}});
  }
  if (const auto& schema = task.schema)
    put_json(
        checkpoint, "columns",
        {{"features", columns_json(schema->features)}, {"targets", columns_json(schema->targets)}});
}

SavedModel SavedModel::read_from(const io::Checkpoint& checkpoint) {
  if (checkpoint.kind != "training" && checkpoint.kind != "weights" && checkpoint.kind != "int8") {
    refuse(R"({} is damaged, or from a newer Lockstep: its kind is "{}".)", checkpoint.name,
           printable(checkpoint.kind));
  }
  return unless_damaged(checkpoint, [&] { return parse_saved_model(checkpoint); });
}

}  // namespace lockstep
