#include "src/data/training/class_weights.h"

namespace lockstep {
namespace {

// scikit-learn's rule, under which the samples' mean weight is 1.
std::vector<float> balanced_weights(const Dataset& data, Index classes) {
  std::vector<double> counts(classes);
  for (Index sample = 0; sample < data.size(); ++sample) ++counts.at(data.label_of(sample));
  const auto seen = static_cast<double>(classes - std::ranges::count(counts, 0));
  std::vector<float> weights(classes);
  std::ranges::transform(counts, weights.begin(), [&](double count) {
    return count > 0 ? static_cast<float>(static_cast<double>(data.size()) / (seen * count)) : 1;
  });
  return weights;
}

}  // namespace

std::vector<float> class_weights_for(const std::string& text, const TrainData& data) {
  if (text.empty()) return {};
  const Task& task = data.task;
  if (task.loss != LossKind::kSoftmax || task.vocabulary)
    refuse("--class-weights is for a classifier with --loss softmax.");
  if (text == "balanced") return balanced_weights(*data.train, task.outputs);
  std::vector<float> weights;
  try {
    for (const std::string& item : split(text, ','))
      weights.push_back(static_cast<float>(cli::parse_number(trim(item), cli::kNotNegative)));
  } catch (const Error& error) {
    refuse("--class-weights takes balanced, or a number for each class: {}", error.what());
  }
  if (std::ssize(weights) != task.outputs)
    refuse("--class-weights has {}, and there are {} classes: {}.",
           count_of(std::ssize(weights), "weight"), with_commas(task.outputs),
           printable(join(task.class_names(), ", ")));
  if (std::ranges::max(weights) == 0) refuse("--class-weights: all are 0, so nothing is learnt.");
  return weights;
}

std::string describe_class_weights(const std::vector<float>& weights, const Task& task) {
  std::vector<std::string> parts = task.class_names();
  for (size_t i = 0; i < parts.size(); ++i) parts[i] += fmt::format(": {:.3g}", weights[i]);
  return "class weights: " + printable(join(parts, ", "));
}

}  // namespace lockstep
