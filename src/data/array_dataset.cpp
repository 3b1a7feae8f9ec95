#include "src/data/array_dataset.h"

#include <cmath>

#include "ops/error.h"

namespace lockstep {
namespace {

constexpr Index kMostClasses = Index{1} << 24;

float byte_divisor(const io::Array& array) {
  const io::ElementType& type = array.type();
  return type.kind == io::ElementType::Kind::kUnsigned && type.bytes == 1 ? 255 : 1;
}

double single_value(const io::Array& array, Index sample) {
  double value = 0;
  array.read(sample, std::span(&value, 1));
  return value;
}

}  // namespace

ArrayDataset::ArrayDataset(const io::Path& inputs_path, const io::Path& labels_path, LossKind loss)
    : files_(
          std::make_shared<Files>(Files{io::load_array(inputs_path), io::load_array(labels_path)})),
      task_{loss, inputs().sample_shape(), labels().sample_size()},
      part_{0, inputs().samples()} {
  if (task_.input.empty()) task_.input = {1};
  if (labels().samples() != size()) {
    refuse("{} has {}, but {} has {}.", labels().name(), count_of(labels().samples(), "label"),
           inputs().name(), count_of(size(), "sample"));
  }
  if (loss == LossKind::kLogistic) check_probabilities();
  if (loss != LossKind::kSoftmax) return;
  if (labels().sample_size() != 1) {
    refuse(
        "{} has values of shape {} for each sample, but --loss softmax needs one class number. "
        "For rows of targets use --loss mse, mae or logistic.",
        labels().name(), format_shape(labels().sample_shape()));
  }
  check_labels(kMostClasses);
  for (Index sample = 0; sample < size(); ++sample)
    task_.outputs = std::max(task_.outputs, label(sample) + 1);
}

void ArrayDataset::check_labels(Index classes) const {
  for (Index sample = 0; sample < labels().samples(); ++sample) {
    const double value = single_value(labels(), sample);
    if (value != std::floor(value)) {
      refuse(
          "{}: label {} (counting from 0) is {:.7g}, not a class number. For regression use --loss "
          "mse.",
          labels().name(), sample, value);
    }
    if (value < 0 || value >= static_cast<double>(classes)) {
      refuse(
          "{}: label {} (counting from 0) is {}, which is out of range: classes run from 0 to {}.",
          labels().name(), sample, value, with_commas(classes - 1));
    }
  }
}

void ArrayDataset::check_probabilities() const {
  std::vector<float> targets(task_.outputs);
  for (Index sample = 0; sample < size(); ++sample) {
    read_targets(sample, targets);
    for (const float target : targets) {
      if (target >= 0 && target <= 1) continue;
      refuse(
          "{}: label {} (counting from 0) holds {}, which is out of range: --loss logistic needs "
          "targets from 0 to 1.",
          labels().name(), sample, target);
    }
  }
}

void ArrayDataset::check_fits(const Task& task) const {
  if (task_.input != task.input) {
    refuse("{} has samples of shape {}, but the model takes {}.", inputs().name(),
           format_shape(task_.input), format_shape(task.input));
  }
  if (task.loss == LossKind::kSoftmax) {
    if (task_.outputs > task.outputs) check_labels(task.outputs);
  } else if (task_.outputs != task.outputs) {
    refuse("{} has {} for each sample, but the model has {}.", labels().name(),
           count_of(task_.outputs, "target"), count_of(task.outputs, "output"));
  }
}

ArrayDataset ArrayDataset::shuffled_part(Key key, Range part) const {
  ArrayDataset subset = *this;
  subset.order_.emplace(key, inputs().samples());
  subset.part_ = part;
  return subset;
}

void ArrayDataset::read(Index sample, const SampleRoom& room, Index place) const {
  const Index size = inputs().sample_size();
  inputs().read(in_file(sample), room.inputs.subspan(place * size, size), byte_divisor(inputs()));
  if (room.targets.empty()) {
    room.labels[place] = label(sample);
  } else {
    read_targets(sample, room.targets.subspan(place * task_.outputs, task_.outputs));
  }
}

// Bytes are numbers, unless they form an image, as the targets of an autoencoder do.
void ArrayDataset::read_targets(Index sample, Floats out) const {
  labels().read(in_file(sample), out, labels().axes() > 2 ? byte_divisor(labels()) : 1);
}

Index ArrayDataset::label(Index sample) const {
  return static_cast<Index>(single_value(labels(), in_file(sample)));
}

}  // namespace lockstep
