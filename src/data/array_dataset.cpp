#include "src/data/array_dataset.h"

#include <cmath>

#include "ops/base/error.h"

namespace lockstep {
namespace {

constexpr Index kMostClasses = Index{1} << 24;
// Bytes that stay this small are flags or counts. Divided by 255, they would teach a model little.
constexpr double kLargestCount = 16;

bool holds_bytes(const io::Array& array) {
  const io::Array::Spread& spread = array.spread();
  return spread.is_whole && spread.least >= 0 && spread.most <= 255 &&
         !array.layout().is_packed() && array.type().kind != io::ElementType::Kind::kBool;
}

void read_scaled(const io::Array& array, Index sample, Floats out, float divisor) {
  array.read(sample, out, divisor);
}
void read_scaled(const io::Array& array, Index sample, std::span<std::uint8_t> out,
                 float /*divisor*/) {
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

// MATLAB's users have samples in the rows of a matrix, and along the last axis of a larger array.
// The other axis is taken where only that `fits`.
template <class Fits>
bool orient(io::Array& array, const Fits& fits) {
  if (!array.layout().is_matlab) return fits();
  const bool usual = array.axes() <= 2;
  for (const bool first : {usual, !usual}) {
    array.take_matlab_samples(first);
    if (fits()) return true;
  }
  array.take_matlab_samples(usual);
  return false;
}

}  // namespace

ByteScale byte_scale_of(const io::Array& array) {
  if (array.is_uint8())
    return array.spread().most > kLargestCount ? ByteScale::kDivided : ByteScale::kUndivided;
  return holds_bytes(array) && array.spread().most > 1 ? ByteScale::kUndivided : ByteScale::kNone;
}

bool is_alike(Shape one, Shape other) {
  std::erase(one, 1);
  std::erase(other, 1);
  return one == other;
}

std::shared_ptr<const ArrayDataset::Files> ArrayDataset::load(const io::Path& inputs_path,
                                                              const io::Path& labels_path,
                                                              const ArrayOptions& options,
                                                              const Shape& input) {
  auto files = std::make_shared<Files>(Files{io::load_array(inputs_path, options.raw_values)});
  if (!labels_path.empty()) files->labels.emplace(io::load_array(labels_path, options.raw_values));
  if (options.stored_axes) return files;
  io::Array& inputs = files->inputs;
  orient(inputs, [&] {
    if (!files->labels) return inputs.sample_size() == size_of(input);
    return orient(*files->labels, [&] {
      return inputs.samples() == files->labels->samples() &&
             (inputs.samples() > 1 || !input.empty());
    });
  });
  return files;
}

ArrayDataset::ArrayDataset(const io::Path& inputs_path, const io::Path& labels_path, LossKind loss,
                           const ArrayOptions& options, const Shape& input)
    : files_(load(inputs_path, labels_path, options, input)),
      least_{loss, inputs().axes() > 1 ? inputs().sample_shape() : Shape{1}},
      task_(least_),
      image_(least_.input) {
  subset = Subset(inputs().samples());
  if (!files_->labels) return;
  divides_targets_ = options.pixel_labels && loss != LossKind::kSoftmax && labels().axes() > 2 &&
                     labels().is_uint8() && labels().spread().most > 1;
  if (labels().samples() != size()) {
    refuse("{} has {}, but {} has {}.", labels().name(), count_of(labels().samples(), "label"),
           inputs().name(), count_of(size(), "sample"));
  }
  least_.outputs = labels().sample_size();
  if (loss == LossKind::kLogistic) check_probabilities();
  if (loss != LossKind::kSoftmax) return;
  least_.outputs = std::max(least_.outputs, count_classes(kMostClasses));
}

std::uint64_t ArrayDataset::fingerprint(Index in_file) const {
  thread_local std::vector<float> values;
  values.resize(inputs().sample_size());
  inputs().read(in_file, values);
  return hash_of(std::as_bytes(std::span(values)));
}

Index ArrayDataset::samples_in_block() const {
  return inputs().layout().block > 0 || !files_->labels ? inputs().layout().block
                                                        : labels().layout().block;
}

bool ArrayDataset::has_bytes() const {
  return task_.ids == 0 && inputs().is_uint8() && divisor_ != 1;
}

std::vector<const io::Array*> ArrayDataset::arrays() const {
  if (!files_->labels) return {&inputs()};
  return {&inputs(), &labels()};
}

// Returns -1 for a row that is not one-hot.
Index ArrayDataset::class_of(Index sample) const {
  if (labels().sample_size() == 1) return static_cast<Index>(single_value(labels(), sample));
  thread_local std::vector<double> row;
  row.resize(labels().sample_size());
  labels().read(sample, row);
  const auto one = std::ranges::find(row, 1);
  return one != row.end() && std::ranges::count(row, 0) + 1 == std::ssize(row) ? one - row.begin()
                                                                               : -1;
}

Index ArrayDataset::count_classes(Index most) {
  std::vector<bool> seen;
  for (Index sample = 0; sample < labels().samples(); ++sample) {
    const bool is_row = labels().sample_size() > 1;
    if (is_row && (labels().axes() > 2 || class_of(sample) < 0)) {
      refuse(
          "{} has values of shape {} for each sample, but --loss softmax needs one class number or "
          "a one-hot row, and label {} (counting from 0) is neither. For rows of targets use "
          "--loss mse, mae or logistic.",
          labels().name(), format_shape(labels().sample_shape()), sample);
    }
    const double value =
        is_row ? static_cast<double>(class_of(sample)) : single_value(labels(), sample);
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
    seen.resize(std::max(seen.size(), static_cast<size_t>(value) + 1));
    seen[static_cast<size_t>(value)] = true;
  }
  classes_seen_ = std::ranges::count(seen, true);
  return std::ssize(seen);
}

void ArrayDataset::check_probabilities() const {
  std::vector<float> targets(least_.outputs);
  for (Index sample = 0; sample < size(); ++sample) {
    read_targets(sample, targets);
    for (const float target : targets) {
      if (target >= 0 && target <= 1) continue;
      refuse(
          "{}: label {} (counting from 0) holds {}, which is out of range: --loss logistic needs "
          "targets from 0 to 1.{}",
          labels().name(), sample, target,
          labels().axes() > 2 && labels().is_uint8() ? " --pixel-labels divides them by 255." : "");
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

void ArrayDataset::choose_divisor(const Task& task) {
  const io::Array::Spread& spread = inputs().spread();
  // Whole numbers are pixels, unless they are floats that hold only 0 and 1, which are scaled ones.
  const bool are_pixels =
      holds_bytes(inputs()) &&
      (spread.most > 1 || inputs().type().kind != io::ElementType::Kind::kFloat);
  const bool divides = task.byte_scale == ByteScale::kNone
                           ? inputs().is_uint8() && spread.most > 1
                           : are_pixels && task.byte_scale == ByteScale::kDivided;
  divisor_ = divides && task.ids == 0 ? 255 : 1;
  if (!divides && task.ids == 0 && task.byte_scale == ByteScale::kDivided &&
      spread.most > kLargestCount)
    refuse(
        "{} has values from {:.4g} to {:.4g}, and the model was trained on unsigned bytes divided "
        "by 255. Save them as such, or from 0 to 1.",
        inputs().name(), spread.least, spread.most);
  if (task.largest_input > 0 && largest_input() > 100 * task.largest_input)
    refuse(
        "{} has values of up to {:.4g} in size, and the model was trained on ones of up to {:.4g}. "
        "Scale them alike.",
        inputs().name(), largest_input(), task.largest_input);
}

void ArrayDataset::describe() {
  findings = {inputs().describe()};
  std::string& text = findings.front();
  if (transposes_) text += "; channels first, moved last";
  if (divisor_ != 1) text += "; divided by 255";
  if (!files_->labels) return;
  findings.push_back(labels().describe());
  if (divides_targets_) findings.back() += "; divided by 255";
  if (task_.loss != LossKind::kSoftmax) return;
  findings.back() +=
      fmt::format("; {}classes from 0 to {}", labels().sample_size() > 1 ? "one-hot rows of " : "",
                  with_commas(least_.outputs - 1));
  if (has_amounts())
    findings.back() += fmt::format(", of which {} occur", with_commas(classes_seen_));
}

void ArrayDataset::serve(const Task& task) {
  const auto fits = [&](const Shape& shape) {
    return is_alike(shape, task.input) || (task.crops && can_crop(shape, task.input));
  };
  const Shape& stored = least_.input;
  transposes_ = stored.size() == 3 && fits(with_channels_last(stored)) &&
                (task.channels_first || !fits(stored));
  image_ = transposes_ ? with_channels_last(stored) : stored;
  if (!fits(image_)) {
    refuse("{} has samples of shape {}, but the model takes {}.", inputs().name(),
           format_shape(stored), format_shape(task.input));
  }
  if (task.ids > 0) check_ids(task.ids);
  task_ = task;
  choose_divisor(task);
  describe();
  if (!files_->labels) return;
  if (task.loss == LossKind::kSoftmax) {
    if (least_.outputs > task.outputs) count_classes(task.outputs);
  } else if (least_.outputs != task.outputs) {
    refuse("{} has {} for each sample, but the model has {}.", labels().name(),
           count_of(least_.outputs, "target"), count_of(task.outputs, "output"));
  }
}

void ArrayDataset::read(Index sample, const SampleBuffers& buffers, Index row) const {
  const Index stored = subset.in_file(sample);
  const Index size = size_of(task_.input);
  if (task_.ids > 0) {
    thread_local std::vector<double> ids;
    ids.resize(size);
    inputs().read(stored, ids);
    if (!std::ranges::all_of(
            ids, [&](double id) { return id >= 0 && id < static_cast<double>(task_.ids); }))
      inputs().fail_as_changed();
    std::ranges::copy(ids, buffers.ids.begin() + row * size);
  } else if (!buffers.bytes.empty()) {
    read_inputs(stored, buffers.variation, buffers.bytes.subspan(row * size, size));
  } else {
    const Floats values = buffers.inputs.subspan(row * size, size);
    read_inputs(stored, buffers.variation, values);
    normalize(task_.normalization, values);
  }
  if (!buffers.labels.empty()) {
    buffers.labels[row] = files_->labels ? class_of(stored) : ops::kNoLabel;
    // All were in range at the start, and kernels rely on that.
    if (files_->labels && !Range{0, least_.outputs}.contains(buffers.labels[row]))
      labels().fail_as_changed();
  }
  if (!buffers.targets.empty() && files_->labels)
    read_targets(stored, buffers.targets.subspan(row * task_.outputs, task_.outputs));
}

template <class T>
void ArrayDataset::read_inputs(Index sample, std::optional<Key> variation, std::span<T> out) const {
  const bool varies = variation && (augmentation.pad > 0 || augmentation.flip);
  const bool crops = varies || std::ssize(out) != inputs().sample_size();
  thread_local std::vector<T> whole;
  if (crops) whole.resize(inputs().sample_size());
  const std::span<T> image = crops ? whole : out;
  read_scaled(inputs(), sample, image, divisor_);
  if (transposes_) move_channels_last(image, image_.back());
  if (crops) crop_image<T>(image, image_, augmentation, variation, out, task_.input);
}

void ArrayDataset::read_targets(Index sample, Floats out) const {
  labels().read(sample, out, divides_targets_ ? 255 : 1);
  if (transposes_ && labels().axes() == 4) move_channels_last(out, labels().layout().shape[1]);
}

}  // namespace lockstep
