#include "src/training/train_data.h"

#include <cmath>

#include "src/data/array_dataset.h"
#include "src/data/text_dataset.h"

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

// Widens the task to the classes that the model has.
void fit_task(const ArrayDataset& train, const Shape& model_output, Task& task) {
  const Index outputs = size_of(model_output);
  const bool classes = task.loss == LossKind::kSoftmax;
  if (model_output.back() != outputs && (classes || outputs != task.outputs)) {
    refuse(
        "--model does not fit the data: it turns a sample of shape {} into {}, and {} needs [{}]. "
        "dense acts on the last axis only: put flatten before it.",
        format_shape(task.input), format_shape(model_output), train.labels().name(), task.outputs);
  }
  if (classes && outputs == 1 && task.outputs == 1)
    refuse("{} holds only class 0: there is nothing to learn.", train.labels().name());
  task.outputs = outputs;
  try {
    train.check_fits(task);
  } catch (const Error& error) {
    refuse("--model does not fit the data: {} End the model with dense(outputs).", error.what());
  }
}

Model read_arrays(const TrainSettings& settings, TrainData& data) {
  const DataSettings& files = settings.data;
  const Key key = settings.key(Purpose::kSplit);
  ArrayDataset train(files.train.inputs, files.train.labels, settings.loss);
  data.task = train.task();
  data.digests = {{"train", train.inputs().digest()}, {"train-labels", train.labels().digest()}};
  Model model = model_for(settings.model, data.task);
  fit_task(train, model.output_shape(), data.task);
  if (!files.valid.inputs.empty()) {
    const ArrayDataset valid(files.valid.inputs, files.valid.labels, settings.loss);
    valid.check_fits(data.task);
    data.digests["valid"] = valid.inputs().digest();
    data.digests["valid-labels"] = valid.labels().digest();
    const Index size = capped(files, valid.size());
    data.valid = std::make_unique<ArrayDataset>(
        size < valid.size() ? valid.shuffled_part(key, {0, size}) : valid);
  } else if (const Index count = held_out(files, train.size(), train.inputs().name()); count > 0) {
    data.valid =
        std::make_unique<ArrayDataset>(train.shuffled_part(key, {0, capped(files, count)}));
    train = train.shuffled_part(key, {count, train.size()});
  }
  data.train = std::make_unique<ArrayDataset>(train);
  return model;
}

Model read_texts(const TrainSettings& settings, TrainData& data) {
  const DataSettings& files = settings.data;
  const auto train = std::make_shared<Corpus>(files.train.inputs, files.text, nullptr);
  Task& task = data.task = {
      settings.loss, {files.text.context}, train->vocabulary()->size(), train->vocabulary()};
  data.digests = {{"train", train->digest()}};
  Model model = model_for(settings.model, task);
  const Shape& output = model.output_shape();
  task.streams = output.size() > 1;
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
    data.valid = std::make_unique<TextDataset>(valid, Range{0, capped(files, valid->size())}, task);
  } else if (kept < train->size()) {
    data.valid = std::make_unique<TextDataset>(
        train, Range{kept, kept + capped(files, train->size() - kept)}, task);
  }
  return model;
}

}  // namespace

Model model_for(const std::string& text, const Task& task) {
  return {text, task.input, task.outputs,
          task.vocabulary ? ConstIndices(task.vocabulary->counts()) : ConstIndices()};
}

Model read_data(const TrainSettings& settings, TrainData& data) {
  Model model =
      settings.data.train.labels.empty() ? read_texts(settings, data) : read_arrays(settings, data);
  if (!settings.data.test.inputs.empty())
    data.test = read_scored_data(settings.data.test, data.task);
  return model;
}

std::unique_ptr<Dataset> read_scored_data(const DataFiles& files, const Task& task) {
  if (task.vocabulary) {
    const auto text = std::make_shared<Corpus>(files.inputs, TextSettings(), task.vocabulary);
    return std::make_unique<TextDataset>(text, Range{0, text->size()}, task);
  }
  auto samples = std::make_unique<ArrayDataset>(files.inputs, files.labels, task.loss);
  samples->check_fits(task);
  return samples;
}

}  // namespace lockstep
