#include "src/data/array_dataset.h"

#include <cmath>

#include "ops/base/error.h"

namespace lockstep {
namespace {

constexpr Index kMostClasses = Index{1} << 24;
constexpr Index kWindowBytes = Index{64} << 20;

float byte_divisor(const io::Array& array) {
  const io::ElementType& type = array.type();
  return type.kind == io::ElementType::Kind::kUnsigned && type.bytes == 1 ? 255 : 1;
}

void read_scaled(const io::Array& array, Index sample, Floats out) {
  array.read(sample, out, byte_divisor(array));
}
void read_scaled(const io::Array& array, Index sample, std::span<std::uint8_t> out) {
  array.read(sample, out);  // ops::ScaleBytes does the rest.
}

double single_value(const io::Array& array, Index sample) {
  double value = 0;
  array.read(sample, std::span(&value, 1));
  return value;
}

bool can_crop(const Shape& image, const Shape& to) {
  return image.size() >= 2 && to.size() >= 2 && image[0] >= to[0] && image[1] >= to[1] &&
         is_alike({image.begin() + 2, image.end()}, {to.begin() + 2, to.end()});
}

}  // namespace

bool is_alike(Shape one, Shape other) {
  std::erase(one, 1);
  std::erase(other, 1);
  return one == other;
}

ArrayDataset::ArrayDataset(const io::Path& inputs_path, const io::Path& labels_path, LossKind loss)
    : files_(std::make_shared<Files>(
          Files{io::load_array(inputs_path),
                labels_path.empty() ? std::nullopt : std::optional(io::load_array(labels_path))})),
      least_{loss, inputs().axes() > 1 ? inputs().sample_shape() : Shape{1}},
      task_(least_),
      subset(all_samples()) {
  if (!files_->labels) return;
  if (labels().samples() != size()) {
    refuse("{} has {}, but {} has {}.", labels().name(), count_of(labels().samples(), "label"),
           inputs().name(), count_of(size(), "sample"));
  }
  least_.outputs = labels().sample_size();
  if (loss == LossKind::kLogistic) check_probabilities();
  if (loss != LossKind::kSoftmax) return;
  if (labels().sample_size() != 1) {
    refuse(
        "{} has values of shape {} for each sample, but --loss softmax needs one class number. For "
        "rows of targets use --loss mse, mae or logistic.",
        labels().name(), format_shape(labels().sample_shape()));
  }
  least_.outputs = count_classes(kMostClasses);
}

Subset ArrayDataset::all_samples() const {
  Index block = 0;
  Index largest = 1;
  for (const io::Array* array : {&inputs(), files_->labels ? &labels() : &inputs()}) {
    if (array->samples_in_block() == 0) continue;
    if (block == 0) block = array->samples_in_block();
    largest = std::max(largest, std::max(block, array->samples_in_block()) * array->sample_size() *
                                    array->type().bytes);
  }
  return Subset(inputs().samples(), block, std::max<Index>(2, kWindowBytes / largest));
}

bool ArrayDataset::has_bytes() const { return task_.ids == 0 && byte_divisor(inputs()) != 1; }

bool ArrayDataset::is_read_in_order() const {
  return inputs().samples_in_block() > 0 || (files_->labels && labels().samples_in_block() > 0);
}

void ArrayDataset::expect(std::optional<Key> key, Index position) const {
  if (!is_read_in_order()) return;
  const Index window = subset.window_at(key, position);
  if (const decltype(Files::expected) now{this, key, window};
      std::exchange(files_->expected, now) == now)
    return;
  const std::vector<Range> ahead = subset.file_ranges(key, {window, window + 2});
  inputs().expect(ahead);
  if (files_->labels) labels().expect(ahead);
}

Index ArrayDataset::count_classes(Index most) const {
  Index classes = 0;
  for (Index sample = 0; sample < labels().samples(); ++sample) {
    const double value = single_value(labels(), sample);
    if (value != std::floor(value)) {
      refuse(
          "{}: label {} (counting from 0) is {:.7g}, not a class number. For regression use --loss "
          "mse.",
          labels().name(), sample, value);
    }
    if (value < 0 || value >= static_cast<double>(most)) {
      refuse(
          "{}: label {} (counting from 0) is {}, which is out of range: classes run from 0 to {}.",
          labels().name(), sample, value, with_commas(most - 1));
    }
    classes = std::max(classes, static_cast<Index>(value) + 1);
  }
  return classes;
}

void ArrayDataset::check_probabilities() const {
  std::vector<float> targets(least_.outputs);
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

void ArrayDataset::check_ids(Index limit) const {
  std::vector<double> ids(inputs().sample_size());
  for (Index sample = 0; sample < inputs().samples(); ++sample) {
    inputs().read(sample, ids);
    for (const double id : ids) {
      if (id == std::floor(id) && id >= 0 && id < static_cast<double>(limit)) continue;
      refuse("{}: sample {} (counting from 0) holds {}, and the embedding takes ids from 0 to {}.",
             inputs().name(), sample, id, with_commas(limit - 1));
    }
  }
}

void ArrayDataset::serve(const Task& task) {
  if (!is_alike(least_.input, task.input) && !(task.crops && can_crop(least_.input, task.input))) {
    refuse("{} has samples of shape {}, but the model takes {}.", inputs().name(),
           format_shape(least_.input), format_shape(task.input));
  }
  if (task.ids > 0) check_ids(task.ids);
  task_ = task;
  if (!files_->labels) return;
  if (task.loss == LossKind::kSoftmax) {
    if (least_.outputs > task.outputs) count_classes(task.outputs);
  } else if (least_.outputs != task.outputs) {
    refuse("{} has {} for each sample, but the model has {}.", labels().name(),
           count_of(least_.outputs, "target"), count_of(task.outputs, "output"));
  }
}

void ArrayDataset::read(Index sample, const SampleBuffers& room, Index row) const {
  const Index stored = subset.in_file(sample);
  const Index size = size_of(task_.input);
  if (task_.ids > 0) {
    thread_local std::vector<double> ids;
    ids.resize(size);
    inputs().read(stored, ids);
    std::ranges::copy(ids, room.ids.begin() + row * size);
  } else if (!room.bytes.empty()) {
    read_inputs(stored, room.variation, room.bytes.subspan(row * size, size));
  } else {
    const Floats values = room.inputs.subspan(row * size, size);
    read_inputs(stored, room.variation, values);
    normalize(task_.normalization, values);
  }
  if (!room.labels.empty())
    room.labels[row] =
        files_->labels ? static_cast<Index>(single_value(labels(), stored)) : ops::kNoLabel;
  if (!room.targets.empty() && files_->labels)
    read_targets(stored, room.targets.subspan(row * task_.outputs, task_.outputs));
}

template <class T>
void ArrayDataset::read_inputs(Index sample, std::optional<Key> variation, std::span<T> out) const {
  const bool varies = variation && (augmentation.pad > 0 || augmentation.flip);
  if (std::ssize(out) == inputs().sample_size() && !varies)
    return read_scaled(inputs(), sample, out);
  thread_local std::vector<T> image;
  image.resize(inputs().sample_size());
  read_scaled(inputs(), sample, image);
  crop_image<T>(image, least_.input, augmentation, variation, out, task_.input);
}

// uint8 targets are divided by 255 only if they form an image, as an autoencoder's do.
void ArrayDataset::read_targets(Index sample, Floats out) const {
  labels().read(sample, out, labels().axes() > 2 ? byte_divisor(labels()) : 1);
}

}  // namespace lockstep
