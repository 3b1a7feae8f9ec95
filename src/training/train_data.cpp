#include "src/training/train_data.h"

#include <cmath>

namespace lockstep {
namespace {

Index held_out(const DataSettings& data, Index samples) {
  if (data.valid_split == 0) return data.valid.inputs.empty() ? data.valid_size : 0;
  return std::max<Index>(1, std::llround(data.valid_split * static_cast<double>(samples)));
}

}  // namespace

TrainData::TrainData(const TrainSettings& settings)
    : train(settings.data.train.inputs, settings.data.train.labels, settings.loss),
      task(train.task()),
      digests{{"train", train.inputs().digest()}, {"train-labels", train.labels().digest()}} {
  const DataSettings& data = settings.data;
  const Key key = settings.key(Purpose::kSplit);
  const auto capped = [&](Index size) {
    return data.valid_size > 0 ? std::min(size, data.valid_size) : size;
  };
  if (!data.valid.inputs.empty()) {
    valid.emplace(data.valid.inputs, data.valid.labels, settings.loss);
    digests["valid"] = valid->inputs().digest();
    digests["valid-labels"] = valid->labels().digest();
    if (capped(valid->size()) < valid->size())
      valid = valid->shuffled_part(key, {0, data.valid_size});
  } else if (const Index count = held_out(data, train.size()); count > 0) {
    if (count >= train.size()) {
      refuse("--valid-{} leaves none of the {} in {} to train on.",
             data.valid_split > 0 ? "split" : "size", count_of(train.size(), "sample"),
             train.inputs().name());
    }
    valid = train.shuffled_part(key, {0, capped(count)});
    train = train.shuffled_part(key, {count, train.size()});
  }
  if (!data.test.inputs.empty()) test.emplace(data.test.inputs, data.test.labels, settings.loss);
}

void TrainData::fit_to(const Shape& model_output) {
  const Index outputs = size_of(model_output);
  const bool classes = task.loss == LossKind::kSoftmax;
  if (model_output.back() != outputs && (classes || outputs != task.outputs)) {
    refuse(
        "--model does not fit the data: it turns a sample of shape {} into {}, and {} needs [{}]. "
        "dense acts on the last axis only: put flatten before it.",
        format_shape(task.input), format_shape(model_output), train.labels().name(), task.outputs);
  }
  if (classes && outputs == 1 && task.outputs == 1) {
    refuse("{} holds only class 0: there is nothing to learn.", train.labels().name());
  }
  task.outputs = outputs;
  try {
    train.check_fits(task);
  } catch (const Error& error) {
    refuse("--model does not fit the data: {} End the model with dense(outputs).", error.what());
  }
  if (valid) valid->check_fits(task);
  if (test) test->check_fits(task);
}

}  // namespace lockstep
