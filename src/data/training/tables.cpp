#include "src/data/table_dataset.h"
#include "src/data/training/readers.h"

namespace lockstep {
namespace {

Schema schema_for(const io::CsvFile& file, const DataRequest& request, const TableSettings& own) {
  const std::optional<InheritedTask>& inherited = request.inherited;
  Schema schema = choose_columns(file, own, request.loss);
  if (!inherited) return schema;
  const Schema known =
      inherited->task.schema ? *inherited->task.schema : plain_columns(file, own, inherited->task);
  schema.features = known.features;
  for (const Column& target : schema.targets) {
    if (std::ranges::count(known.features, target.name, &Column::name) > 0)
      refuse(
          R"(--target: "{}" is a feature of the model of --init, which would be told the answer.)",
          printable(target.name));
  }
  if (!inherited->keeps_outputs) return schema;
  if (!std::ranges::equal(schema.targets, known.targets, {}, &Column::is_text, &Column::is_text))
    refuse("--target and --loss do not match the model. {}", advice_on_outputs(request));
  for (size_t i = 0; i < known.targets.size(); ++i) {
    const std::string name = schema.targets[i].name;
    schema.targets[i] = known.targets[i];
    schema.targets[i].name = name;
  }
  return schema;
}

// That column is no feature of a new model, since validation would meet only values that training
// has not.
std::vector<std::string> read_groups(const DataRequest& request, const TableSettings& own,
                                     Schema& schema) {
  io::CsvFile file = open_table(request.files.train.inputs, own,
                                request.inherited ? request.inherited->task.schema.get() : nullptr);
  const Index column = indices_of(file, {request.files.valid_by}, "valid-by").front();
  const std::string& name = file.dialect().names[column];
  if (std::ranges::count(schema.targets, name, &Column::name) > 0)
    refuse(R"(--target and --valid-by both name "{}".)", printable(name));
  if (!request.inherited)
    std::erase_if(schema.features, [&](const Column& feature) { return feature.name == name; });
  if (schema.features.empty())
    refuse("--valid-by leaves {} no column to predict from.", file.name());
  return std::move(file.read_as_text({column}).front());
}

// Ages or counts may leave no gaps, but classes are numbered from 0 or 1.
bool has_amounts(const Column& target) {
  if (!target.goes_by_value) return false;
  const double least = io::number_in(target.categories.front(), '.').value_or(0);
  const double most = io::number_in(target.categories.back(), '.').value_or(0);
  return look_like_amounts(target.width(), most - std::min(least, 1.0) + 1);
}

}  // namespace

Model read_data(const DataRequest& request, const TableSettings& own, TrainData& data) {
  const std::optional<InheritedTask>& inherited = request.inherited;
  const DataSettings& files = request.files;
  io::CsvFile file =
      open_table(files.train.inputs, own, inherited ? inherited->task.schema.get() : nullptr);
  Schema schema = schema_for(file, request, own);
  const std::vector<std::string> groups =
      files.valid_by.empty() ? std::vector<std::string>() : read_groups(request, own, schema);
  TableDataset train(file, std::move(schema), own, request.loss);
  if (!files.valid_by.empty()) train.group_by(files.valid_by, groups);
  data.digests = {{"train", train.digest()}};
  if (train.lacks_features() && files.holds_out() && request.refuses_seen_samples &&
      !request.trained_on.empty())
    refuse(
        "without the columns of --ignore, --{0} would hold out other rows than the model of --init "
        "did. Give new samples as --valid, or add --allow-change {0}.",
        files.hold_out_flag());
  const std::optional<Subset> held = hold_out(request, train, data);
  if (!inherited) train.learn_features();
  if (!inherited || !inherited->keeps_outputs) train.learn_targets();
  if (const Column target = train.task().schema->targets.front();
      request.has_default_loss && has_amounts(target))
    refuse(
        R"({}: the column "{}" has {} different whole numbers, which look more like amounts than like classes. {})",
        file.name(), printable(target.name), with_commas(target.width()), kOnAmounts);
  train.bind();
  train.findings.push_back(train.describe_columns());
  Task& task = data.task = train.task();
  Model model = task.build_model(request.model);
  if (const Index outputs = check_output(model, task, file.name()); outputs != task.outputs)
    refuse("--model does not fit the data: it has {}, and --target needs {}. {}",
           count_of(outputs, "output"), task.outputs, advice_on_outputs(request));
  std::optional<TableDataset> valid;
  if (!files.valid.inputs.empty()) {
    io::CsvFile other = open_table(files.valid.inputs, own, task.schema.get());
    valid.emplace(other, *task.schema, own, request.loss).bind();
    data.digests["valid"] = valid->digest();
  }
  hand_over(request, train, valid, held, data);
  return model;
}

}  // namespace lockstep
