#include "src/train/train_data.h"

#include <cmath>

#include "src/data/array_dataset.h"
#include "src/data/picture_dataset.h"
#include "src/data/table_dataset.h"
#include "src/data/text_dataset.h"
#include "src/data/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

// How many of the training samples or tokens go to validation.
Index held_out(const DataSettings& data, Index size, const std::string& name) {
  const Index split =
      std::max<Index>(1, std::llround(data.valid_split * static_cast<double>(size)));
  const Index count = !data.valid.inputs.empty() ? 0
                      : data.valid_split > 0     ? split
                                                 : data.valid_size;
  if (count >= size) {
    refuse("--valid-{} leaves none of the {} in {} to train on.",
           data.valid_split > 0 ? "split" : "size", count_of(size, "sample"), name);
  }
  return count;
}

Index capped(const DataSettings& data, Index size) {
  return data.valid_size > 0 ? std::min(size, data.valid_size) : size;
}

// Moves samples to validation, if the settings ask for that.
template <class Samples>
std::optional<Samples> hold_out(const TrainSettings& settings, Samples& train,
                                const std::string& name) {
  const Index count = held_out(settings.data, train.size(), name);
  if (count == 0) return {};
  Samples valid = train;
  std::tie(valid.subset, train.subset) = train.subset.split(settings.key(Purpose::kSplit), count);
  return valid;
}

template <class Samples>
void validate_on(const TrainSettings& settings, Samples valid, TrainData& data) {
  if (const Index size = capped(settings.data, valid.size()); size < valid.size())
    valid.subset = valid.subset.split(settings.key(Purpose::kSplit), size).first;
  data.valid = std::make_unique<Samples>(std::move(valid));
}

// Returns how many outputs it has.
Index check_output(const Model& model, const Task& task, const std::string& labels) {
  const Shape& shape = model.output_shape();
  const Index outputs = size_of(shape);
  if (shape.back() != outputs && (task.loss == LossKind::kSoftmax || outputs != task.outputs)) {
    refuse(
        "--model does not fit the data: it turns a sample of shape {} into {}, and {} needs [{}]. "
        "dense acts on the last axis only: put flatten before it.",
        format_shape(task.input), format_shape(shape), labels, task.outputs);
  }
  return outputs;
}

std::string_view advice_on_outputs(const std::optional<InheritedTask>& inherited) {
  return inherited && inherited->keeps_outputs
             ? "For other outputs than those of --init, add --replace-last."
             : "End the model with dense(outputs).";
}

// A model that starts by flattening or reshaping takes the axes as they are, whatever they mean.
bool moves_channels(const TrainSettings& settings, const Shape& shape) {
  const ImageSettings& images = settings.data.images;
  if (images.channels_first.value_or(false) && shape.size() != 3)
    refuse("--channels first needs samples with three axes, and these have the shape {}.",
           format_shape(shape));
  const std::string first = parse_model(settings.model).front().kind;
  const bool sees_pixels =
      !images.crop.empty() || images.augmentation.pad > 0 || images.augmentation.flip ||
      images.normalize ||
      (first != "flatten" && first != "reshape" && first != "dense" && first != "embedding");
  return images.channels_first.value_or(sees_pixels && looks_channels_first(shape) &&
                                        !settings.data.tables.as_stored);
}

// The shape and the scale in which the model gets its samples.
Task prepare_images(const TrainSettings& settings, const std::optional<InheritedTask>& inherited,
                    ArrayDataset& train) {
  const ImageSettings& images = settings.data.images;
  Task task = train.least_task();
  task.channels_first =
      moves_channels(settings, task.input) &&
      !(inherited && task.input == inherited->task.input && !inherited->task.channels_first);
  if (task.channels_first) task.input = with_channels_last(task.input);
  task.converts =
      task.channels_first || std::ranges::any_of(train.arrays(), [](const io::Array* array) {
        return array->layout().is_packed();
      });
  if (!settings.data.tables.as_stored) task.byte_scale = byte_scale_of(train.inputs());
  if (inherited && inherited->task.byte_scale != ByteScale::kNone &&
      task.byte_scale != ByteScale::kNone)
    task.byte_scale = inherited->task.byte_scale;
  const bool varies =
      !images.crop.empty() || images.augmentation.pad > 0 || images.augmentation.flip;
  if (varies && task.input.size() != 2 && task.input.size() != 3)
    refuse("--crop, --crop-pad and --flip need images, and {} has samples of shape {}.",
           train.inputs().name(), format_shape(task.input));
  if (varies && train.labels().axes() > 2)
    refuse("--crop, --crop-pad and --flip would move the images, but not their targets.");
  if (inherited && (is_alike(task.input, inherited->task.input) ||
                    (inherited->task.crops && images.crop.empty()))) {
    task.input = inherited->task.input;
    task.crops = inherited->task.crops;
  }
  if (!images.crop.empty()) {
    std::ranges::copy(parse_sides(images.crop, 1), task.input.begin());
    task.crops = true;
  }
  train.serve(task);
  train.augmentation = images.augmentation;
  if (inherited) task.normalization = inherited->task.normalization;
  if (images.normalize && task.normalization.mean.empty())
    task.normalization = measure_channels(train, task.input);
  return task;
}

Model read_arrays(const TrainSettings& settings, const std::optional<InheritedTask>& inherited,
                  TrainData& data) {
  const DataSettings& files = settings.data;
  ArrayDataset train(files.train.inputs, files.train.labels, settings.loss, files.tables.as_stored);
  data.digests = {{"train", train.inputs().digest()}, {"train-labels", train.labels().digest()}};
  std::optional<ArrayDataset> valid = hold_out(settings, train, train.inputs().name());
  Task& task = data.task = prepare_images(settings, inherited, train);
  if (inherited && inherited->keeps_outputs) task.outputs = inherited->task.outputs;
  Model model = task.build_model(settings.model);
  task.outputs = check_output(model, task, train.labels().name());
  if (task.loss == LossKind::kSoftmax && task.outputs == 1 && train.least_task().outputs == 1)
    refuse("{} holds only class 0: there is nothing to learn.", train.labels().name());
  try {
    train.serve(task);
  } catch (const Error& error) {
    refuse("--model does not fit the data: {} {}", error.what(),
           task.outputs < train.least_task().outputs || task.ids == 0 ? advice_on_outputs(inherited)
                                                                      : "");
  }
  if (!files.valid.inputs.empty()) {
    valid.emplace(files.valid.inputs, files.valid.labels, settings.loss, files.tables.as_stored);
    data.digests["valid"] = valid->inputs().digest();
    data.digests["valid-labels"] = valid->labels().digest();
  }
  data.findings = train.findings;
  if (valid) {
    valid->serve(task);
    if (!files.valid.inputs.empty())
      std::ranges::copy(valid->findings, std::back_inserter(data.findings));
    validate_on(settings, *valid, data);
  }
  data.train = std::make_unique<ArrayDataset>(train);
  return model;
}

Task task_for_pictures(const TrainSettings& settings, const std::optional<InheritedTask>& inherited,
                       const PictureDataset& train) {
  const ImageSettings& images = settings.data.images;
  Task task = inherited ? inherited->task : Task{.input = {0, 0, 3}};
  task.loss = settings.loss;
  task.crops = task.converts = true;
  if (task.byte_scale == ByteScale::kNone) task.byte_scale = ByteScale::kDivided;
  if (task.input.size() > 1 && (!inherited || !images.crop.empty()))
    std::ranges::copy(images.crop.empty() ? train.common_size() : parse_sides(images.crop, 1),
                      task.input.begin());
  task.centre_share = images.augmentation.resizes ? 224.0 / 256 : 1;
  const std::vector<std::string> classes = train.classes();
  if (inherited && inherited->keeps_outputs) {
    if (std::ssize(classes) > std::max<Index>(2, task.outputs) ||
        (!task.classes.empty() && !std::ranges::includes(task.classes, classes)))
      refuse("the subfolders of --train are not the classes of the model. {}",
             advice_on_outputs(inherited));
    return task;
  }
  if (classes.size() < 2)
    refuse("{} has only one subfolder of pictures: there is nothing to learn.",
           settings.data.train.inputs.string());
  constexpr std::array kSplits{"train", "val", "valid", "validation", "test"};
  if (std::ranges::all_of(
          classes, [&](const std::string& name) { return std::ranges::count(kSplits, name) > 0; }))
    refuse(
        "{} has the subfolders {}, which look like no classes. Give them to --train, --valid and "
        "--test.",
        settings.data.train.inputs.string(), join(classes, ", "));
  if (task.loss == LossKind::kLogistic && classes.size() > 2)
    refuse("there are {} classes, and --loss logistic takes two. Use --loss softmax.",
           classes.size());
  task.classes = classes;
  task.outputs = task.loss == LossKind::kLogistic ? 1 : std::ssize(classes);
  return task;
}

Model read_pictures(const TrainSettings& settings, const std::optional<InheritedTask>& inherited,
                    TrainData& data) {
  const DataSettings& files = settings.data;
  const auto open = [&](const std::string& flag, const io::Path& path) {
    PictureDataset pictures(path, true);
    pictures.check_pictures(settings.dry_run, files.text.threads);
    data.digests[flag] = pictures.digest();
    data.findings.push_back(pictures.findings.front());
    return pictures;
  };
  PictureDataset train = open("train", files.train.inputs);
  std::optional<PictureDataset> valid = hold_out(settings, train, files.train.inputs);
  if (!files.valid.inputs.empty()) valid = open("valid", files.valid.inputs);
  Task& task = data.task = task_for_pictures(settings, inherited, train);
  Model model = task.build_model(settings.model);
  if (const Index outputs = check_output(model, task, files.train.inputs); outputs != task.outputs)
    refuse("--model does not fit the data: it has {}, and the subfolders need {}. {}",
           count_of(outputs, "output"), task.outputs, advice_on_outputs(inherited));
  train.serve(task);
  if (files.images.normalize && task.normalization.mean.empty()) {
    task.normalization = measure_channels(train, task.input);
    train.serve(task);
  }
  train.augmentation = files.images.augmentation;
  if (valid) {
    valid->serve(task);
    validate_on(settings, *valid, data);
  }
  data.train = std::make_unique<PictureDataset>(train);
  return model;
}

Schema schema_for(const io::CsvFile& file, const TrainSettings& settings,
                  const std::optional<InheritedTask>& inherited) {
  Schema schema = choose_columns(file, settings.data.tables, settings.loss);
  if (!inherited) return schema;
  const Schema known = inherited->task.schema
                           ? *inherited->task.schema
                           : plain_columns(file, settings.data.tables, inherited->task);
  schema.features = known.features;
  if (!inherited->keeps_outputs) return schema;
  if (!std::ranges::equal(schema.targets, known.targets, {}, &Column::is_text, &Column::is_text))
    refuse("--target and --loss do not match the model. {}", advice_on_outputs(inherited));
  for (size_t i = 0; i < known.targets.size(); ++i) {
    const std::string name = schema.targets[i].name;
    schema.targets[i] = known.targets[i];
    schema.targets[i].name = name;
  }
  return schema;
}

Model read_tables(const TrainSettings& settings, const std::optional<InheritedTask>& inherited,
                  TrainData& data) {
  const DataSettings& files = settings.data;
  io::CsvFile file = open_table(files.train.inputs, files.tables,
                                inherited ? inherited->task.schema.get() : nullptr);
  TableDataset train(file, schema_for(file, settings, inherited), files.tables, settings.loss);
  data.digests = {{"train", train.digest()}};
  std::optional<TableDataset> valid = hold_out(settings, train, file.name());
  if (!inherited) train.learn_features();
  if (!inherited || !inherited->keeps_outputs) train.learn_targets();
  train.bind();
  data.findings = train.findings;
  data.findings.push_back(train.describe_columns());
  Task& task = data.task = train.task();
  Model model = task.build_model(settings.model);
  if (const Index outputs = check_output(model, task, file.name()); outputs != task.outputs)
    refuse("--model does not fit the data: it has {}, and --target needs {}. {}",
           count_of(outputs, "output"), task.outputs, advice_on_outputs(inherited));
  if (valid) {
    TableDataset scaled_alike = train;
    scaled_alike.subset = valid->subset;
    validate_on(settings, scaled_alike, data);
  } else if (!files.valid.inputs.empty()) {
    io::CsvFile other = open_table(files.valid.inputs, files.tables, task.schema.get());
    valid.emplace(other, *task.schema, files.tables, settings.loss).bind();
    data.digests["valid"] = valid->digest();
    std::ranges::copy(valid->findings, std::back_inserter(data.findings));
    validate_on(settings, *valid, data);
  }
  data.train = std::make_unique<TableDataset>(train);
  return model;
}

// A model of bare ids may be given a tokenizer. Any other keeps the one that it has.
std::shared_ptr<const Vocabulary> inherited_vocabulary(
    const Task& task, const std::shared_ptr<const Tokenizer>& given) {
  const std::shared_ptr<const Vocabulary>& known = task.vocabulary;
  if (!known || !given || (known->tokenizer() && known->tokenizer()->digest() == given->digest()))
    return known;
  if (known->tokenizer() || known->kind() != TokenKind::kIds)
    refuse("--tokenizer has other tokens than the model of --init was trained on. Leave it out.");
  return std::make_shared<Vocabulary>(given, known->counts());
}

Model read_texts(const TrainSettings& settings, const std::optional<InheritedTask>& inherited,
                 TrainData& data) {
  const DataSettings& files = settings.data;
  const auto train = std::make_shared<Corpus>(
      files.train.inputs, files.text,
      inherited ? inherited_vocabulary(inherited->task, files.text.tokenizer) : nullptr);
  Task& task = data.task = {.loss = settings.loss,
                            .outputs = train->vocabulary()->size(),
                            .vocabulary = train->vocabulary(),
                            .pretrained = inherited ? inherited->task.pretrained : nullptr};
  task.set_context(files.text.context);
  data.digests = {{"train", train->digest()}};
  if (const auto& tokenizer = task.vocabulary->tokenizer())
    data.digests["tokenizer"] = tokenizer->digest();
  data.findings = {train->describe()};
  task.converts = train->had_json_lines();
  Model model = task.build_model(settings.model);
  const Shape& output = model.output_shape();

  if (output.back() != (is_tree(task.loss) ? 1 : task.outputs)) {
    refuse(
        "--model does not fit the data: it gives {} for a vocabulary of {}. End it with "
        "dense(outputs), or use --loss softmax-tree.",
        format_shape(output), with_commas(task.outputs));
  }
  if (task.streams && settings.epoch_size > 0)
    refuse(
        "--epoch-size draws samples at random, and this model reads its text in order. Use "
        "--valid-every.");
  const Index kept = train->size() - held_out(files, train->size(), train->name());
  data.train = std::make_unique<TextDataset>(train, Range{0, kept}, task);
  if (!files.valid.inputs.empty()) {
    const auto valid = std::make_shared<Corpus>(files.valid.inputs, files.text, task.vocabulary);
    data.digests["valid"] = valid->digest();
    data.findings.push_back(valid->describe());
    data.valid = std::make_unique<TextDataset>(valid, Range{0, capped(files, valid->size())}, task);
  } else if (kept < train->size()) {
    data.valid = std::make_unique<TextDataset>(
        train, Range{kept, kept + capped(files, train->size() - kept)}, task);
  }
  return model;
}

}  // namespace

std::vector<const io::Array*> TrainData::arrays() const {
  std::vector<const io::Array*> all;
  for (const Dataset* data : {train.get(), valid.get(), test.get()}) {
    if (data != nullptr) std::ranges::copy(data->arrays(), std::back_inserter(all));
  }
  return all;
}

Model read_data(const TrainSettings& settings, const std::optional<InheritedTask>& inherited,
                TrainData& data) {
  const DataSettings& files = settings.data;
  if (inherited && inherited->task.schema && !files.is_table())
    refuse("the model of --init was trained on a table, and takes no other data. Give --target.");
  if (inherited && inherited->task.vocabulary && !files.is_text())
    refuse("the model of --init was trained on a text, and takes no other data.");
  Model model = (files.is_table()     ? read_tables
                 : files.is_text()    ? read_texts
                 : files.are_pictures ? read_pictures
                                      : read_arrays)(settings, inherited, data);
  data.task.as_stored = files.tables.as_stored;
  if (!files.test.inputs.empty()) {
    data.test = read_new_data(files.test, files.tables, files.text.field, data.task, true,
                              files.text.threads);
    std::ranges::copy(data.test->findings, std::back_inserter(data.findings));
  }
  return model;
}

}  // namespace lockstep
