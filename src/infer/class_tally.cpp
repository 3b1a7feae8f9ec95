#include "src/infer/class_tally.h"

#include <cmath>

#include "src/infer/outputs.h"

namespace lockstep {
namespace {

// All ranks' values, one rank's after another's.
template <class T>
std::vector<T> from_all_ranks(const ProcessGroup& group, const std::vector<T>& mine) {
  const std::string own(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(T));
  const std::string bytes = join(group.all_gather(own), "");
  std::vector<T> all(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<char*>(all.data()));
  return all;
}

// The share of pairs in which the positive sample ranks higher. A tie counts half.
std::optional<double> area_under_roc(std::vector<float> negatives,
                                     const std::vector<float>& positives) {
  const auto is_nan = [](float chance) { return std::isnan(chance); };
  if (negatives.empty() || positives.empty() || std::ranges::any_of(negatives, is_nan) ||
      std::ranges::any_of(positives, is_nan))
    return {};
  std::ranges::sort(negatives);
  Index halves = 0;
  for (const float chance : positives) {
    const auto [first, last] = std::equal_range(negatives.begin(), negatives.end(), chance);
    halves += 2 * (first - negatives.begin()) + (last - first);
  }
  return static_cast<double>(halves) / 2 / static_cast<double>(negatives.size() * positives.size());
}

}  // namespace

ClassTally::ClassTally(const Task& task) : task_(task), mine_{task.class_names()} {
  const Index count = std::ssize(mine_.names);
  mine_.classes.resize(count);
  if (count <= ClassScores::kLargestMatrix) mine_.confusion.resize(count * count);
}

void ClassTally::add(Stream& stream, const Batch& batch, ConstTensor outputs) {
  const std::vector<float> values = read_back(stream, outputs);
  std::vector<Index> labels(batch.tokens.labels.begin(), batch.tokens.labels.end());
  if (labels.empty()) {
    for (const float target : read_back(stream, batch.targets))
      labels.push_back(target > 0.5F ? 1 : 0);
  }
  for (Index row = 0; row < batch.samples; ++row)
    add_sample(ConstFloats(values).subspan(row * task_.outputs, task_.outputs), labels[row]);
}

void ClassTally::add_sample(ConstFloats outputs, Index label) {
  const Index predicted = task_.loss == LossKind::kLogistic
                              ? static_cast<Index>(outputs[0] > 0)
                              : std::ranges::max_element(outputs) - outputs.begin();
  ++mine_.classes[label].samples;
  ++mine_.classes[predicted].predicted;
  mine_.classes[label].right += label == predicted ? 1 : 0;
  if (!mine_.confusion.empty()) ++mine_.confusion[label * mine_.classes.size() + predicted];
  if (mine_.classes.size() != 2) return;
  std::array<double, 2> chances{};
  interpret(task_, outputs, chances);
  chances_[label].push_back(
      static_cast<float>(chances[task_.has_two_classes() ? 1 : task_.outputs - 1]));
}

ClassScores ClassTally::total(const ProcessGroup& group) const {
  ClassScores all = ClassTally(task_).mine_;
  size_t place = 0;
  for (const ClassScores::OfClass& part : from_all_ranks(group, mine_.classes)) {
    ClassScores::OfClass& sum = all.classes[place++ % all.classes.size()];
    sum = {sum.samples + part.samples, sum.predicted + part.predicted, sum.right + part.right};
  }
  place = 0;
  for (const Index count : from_all_ranks(group, mine_.confusion))
    all.confusion[place++ % all.confusion.size()] += count;
  if (all.classes.size() != 2) return all;
  std::vector<float> negatives = from_all_ranks(group, chances_[0]);
  all.auc = area_under_roc(std::move(negatives), from_all_ranks(group, chances_[1]));
  return all;
}

}  // namespace lockstep
