#include "src/data/picture_dataset.h"

#include <cmath>

#include "io/encoding.h"
#include "ops/base/digest.h"
#include "src/data/resize.h"

namespace lockstep {
namespace {

std::array<double, 2> sides_of(const io::Picture& picture) {
  return {static_cast<double>(picture.height), static_cast<double>(picture.width)};
}

// The largest part that has the proportions of `size`, times `share`: at random, or in the centre.
Cutout covering_cutout(const io::Picture& picture, Sides size, double share,
                       std::optional<Key> key) {
  const std::array whole = sides_of(picture);
  const double scale = share * std::min(whole[0] / static_cast<double>(size[0]),
                                        whole[1] / static_cast<double>(size[1]));
  Cutout cutout{};
  for (size_t axis = 0; axis < 2; ++axis) {
    cutout.length[axis] = scale * static_cast<double>(size[axis]);
    cutout.start[axis] = (whole[axis] - cutout.length[axis]) * (key ? key->uniform(axis) : 0.5);
  }
  return cutout;
}

Cutout central_cutout(const io::Picture& picture, const Task& task) {
  const std::array whole = sides_of(picture);
  if (task.scaling.way == Scaling::Way::kStretched) return {{}, whole};
  const std::optional<Index> edge = task.scaled_edge();
  if (!edge) return covering_cutout(picture, {task.input[0], task.input[1]}, task.centre_share, {});
  const auto size = static_cast<double>(task.input[0]);
  Cutout cutout{};
  for (size_t axis = 0; axis < 2; ++axis) {
    const double scaled =
        std::floor(static_cast<double>(*edge) * whole[axis] / std::ranges::min(whole));
    const double half = (scaled - size) / 2;
    const double margin =
        task.scaling.way == Scaling::Way::kTimm ? std::nearbyint(half) : std::floor(half);
    cutout.start[axis] = margin * whole[axis] / scaled;
    cutout.length[axis] = size * whole[axis] / scaled;
  }
  return cutout;
}

// Inception's rule (arXiv 1409.4842): 8% to 100% of the area, with proportions from 3:4 to 4:3.
Cutout random_cutout(const io::Picture& picture, Sides size, Key key) {
  const std::array whole = sides_of(picture);
  for (Index attempt = 0; attempt < 10; ++attempt) {
    const Key own = key.with(attempt);
    const double area = whole[0] * whole[1] * (0.08 + 0.92 * own.uniform(2));
    const double ratio = std::pow(4.0 / 3, 2.0 * own.uniform(3) - 1);
    Cutout cutout{{}, {std::round(std::sqrt(area / ratio)), std::round(std::sqrt(area * ratio))}};
    if (std::ranges::min(cutout.length) < 1 || cutout.length[0] > whole[0] ||
        cutout.length[1] > whole[1])
      continue;
    for (size_t axis = 0; axis < 2; ++axis)
      cutout.start[axis] = std::floor((whole[axis] - cutout.length[axis] + 1) * own.uniform(axis));
    return cutout;
  }
  return covering_cutout(picture, size, 1, {});
}

template <class T>
constexpr T kOpaque = std::is_integral_v<T> ? 255 : 1;

// The sum of the values times their weights, which add up to `total`.
template <class T, size_t kCount>
T blend(std::array<T, kCount> values, std::array<int, kCount> weights, int total) {
  using Sum = std::conditional_t<std::is_integral_v<T>, int, float>;
  Sum sum = std::is_integral_v<T> ? total / 2 : 0;
  for (size_t i = 0; i < kCount; ++i) sum += values[i] * static_cast<Sum>(weights[i]);
  return static_cast<T>(sum / static_cast<Sum>(total));
}

// By the weights of ITU-R BT.601.
template <class T>
void rgb_to_grey(std::vector<T>& values) {
  for (size_t pixel = 0; 3 * pixel < values.size(); ++pixel)
    values[pixel] = blend<T, 3>({values[3 * pixel], values[3 * pixel + 1], values[3 * pixel + 2]},
                                {299, 587, 114}, 1000);
  values.resize(values.size() / 3);
}

template <class T>
void remove_alpha(std::vector<T>& values, Transparency how) {
  constexpr int kSteps = std::is_integral_v<T> ? 255 : 65535;
  const T ground = how == Transparency::kWhite ? kOpaque<T> : 0;
  for (size_t pixel = 0; 4 * pixel < values.size(); ++pixel) {
    const auto cover = static_cast<int>(
        std::lround(static_cast<double>(values[4 * pixel + 3]) * kSteps / kOpaque<T>));
    for (size_t channel = 0; channel < 3; ++channel) {
      const T value = values[4 * pixel + channel];
      values[3 * pixel + channel] =
          how == Transparency::kDrop
              ? value
              : blend<T, 2>({value, ground}, {cover, kSteps - cover}, kSteps);
    }
  }
  values.resize(values.size() / 4 * 3);
}

template <class T>
void add_alpha(std::vector<T>& values) {
  std::vector<T> wider(values.size() / 3 * 4, kOpaque<T>);
  for (size_t i = 0; i < values.size(); ++i) wider[i + i / 3] = values[i];
  values = std::move(wider);
}

Index channels_of(const Task& task) { return task.input.size() > 2 ? task.input[2] : 1; }

}  // namespace

PictureDataset::PictureDataset(const DataFiles& files, bool labelled)
    : folder_(files.pictures),
      labelled_(labelled),
      is_deep_(std::ranges::any_of(folder_->facts, &io::PictureFacts::is_deep)) {
  subset = Subset(std::ssize(folder_->files));
  std::string text = fmt::format("{}: {}", files.inputs.string(), count_of(size(), "picture"));
  if (labelled)
    text += fmt::format(" in {}: {}", count_of(std::ssize(classes()), "subfolder"),
                        printable(join(classes(), ", ")));
  if (const std::vector<std::string>& others = folder_->left_out; !others.empty())
    text += fmt::format("; left out {}: {}", count_of(std::ssize(others), "other file"),
                        printable(join(others, ", ")));
  if (is_deep_) text += "; more than 8 bits a value";
  findings = {text};
}

std::vector<std::string> PictureDataset::file_names() const {
  std::vector<std::string> names(size());
  for (Index sample = 0; sample < size(); ++sample) names[sample] = name_of(subset.in_file(sample));
  return names;
}

Sides PictureDataset::common_size() const {
  const io::PictureFacts& first = folder_->facts.front();
  for (const io::PictureFacts& other : folder_->facts) {
    if (other.height != first.height || other.width != first.width)
      refuse("the pictures in {} differ in size. Give the size to train on, as in --crop 224.",
             folder_->root.string());
  }
  return {first.height, first.width};
}

std::optional<io::Path> PictureDataset::first_transparent() const {
  const auto found = std::ranges::find_if(folder_->facts, &io::PictureFacts::has_alpha);
  if (found == folder_->facts.end()) return {};
  return folder_->root / name_of(found - folder_->facts.begin());
}

std::string PictureDataset::digest() const {
  Digest digest;
  for (const std::string& name : classes()) digest.add(name).add("/");
  for (size_t file = 0; file < folder_->files.size(); ++file)
    digest.add(
        fmt::format("{} {} ", folder_->files[file].subfolder, folder_->facts[file].pixel_hash));
  return digest.hex();
}

// A model without names of classes takes folders that are named by number, or all in their order.
void PictureDataset::match_classes() {
  if (!task_.classifies())
    refuse(
        "a folder of pictures gives each one class, which needs --loss softmax, or logistic with "
        "one output.");
  const std::vector<std::string> known = task_.class_names();
  const std::vector<std::string>& own = classes();
  std::map<std::string, Index> numbers;
  for (Index number = 0; const std::string& name : known)
    numbers.emplace(io::composed(name), number++);
  const auto stranger =
      std::ranges::find_if(own, [&](const std::string& name) { return !numbers.contains(name); });
  if (stranger != own.end() && !(task_.classes.empty() && own.size() == known.size()))
    refuse(R"({}: the model has no class "{}". It has {}.)", folder_->root.string(),
           printable(*stranger), printable(join(known, ", ")));
  labels_.clear();
  for (const std::string& name : own)
    labels_.push_back(stranger == own.end() ? numbers[name] : std::ssize(labels_));
}

void PictureDataset::serve(const Task& task) {
  const Shape& input = task.input;
  if (task.ids > 0 || task.schema ||
      !(input.size() == 2 ||
        (input.size() == 3 && (input[2] == 1 || input[2] == 3 || input[2] == 4))))
    refuse("{} holds pictures, and the model takes {}.", folder_->root.string(),
           task.vocabulary ? "text"
           : task.schema   ? "rows of a table"
                           : "samples of shape " + format_shape(input));
  if (const std::optional<io::Path> path = first_transparent();
      path && channels_of(task) < 4 && task.transparency == Transparency::kAuto)
    refuse(
        "{} is partly transparent, and the model has no channel for that. Give --transparency "
        "white or black to put it on such a ground, or drop.",
        path->string());
  task_ = task;
  if (labelled_) match_classes();
}

Index PictureDataset::label_of(Index sample) const {
  return labelled_ ? labels_[folder_->files[subset.in_file(sample)].subfolder] : ops::kNoLabel;
}

template <class T>
void PictureDataset::prepare(io::Picture picture, std::optional<Key> variation,
                             std::span<T> out) const {
  auto& values = std::get<std::vector<T>>(picture.values);
  const bool wants_alpha = channels_of(task_) == 4;
  if (picture.channels == 4 && !wants_alpha) remove_alpha(values, task_.transparency);
  if (picture.channels == 3 && wants_alpha) add_alpha(values);
  picture.channels = wants_alpha ? 4 : 3;
  const Sides size{task_.input[0], task_.input[1]};
  const Cutout cutout = !variation             ? central_cutout(picture, task_)
                        : augmentation.resizes ? random_cutout(picture, size, variation->with(0))
                                               : covering_cutout(picture, size, task_.centre_share,
                                                                 variation->with(0));
  std::vector<T> scaled(picture.channels * size[0] * size[1]);
  task_.scaling.is_published()
      ? resize_as_pillow<T>(picture, cutout, size, task_.scaling.is_bicubic, scaled)
      : resize<T>(picture, cutout, size, scaled);
  if (scaled.size() != out.size()) rgb_to_grey(scaled);
  crop_image<T>(scaled, task_.input, augmentation, variation, out, task_.input);
}

void PictureDataset::read(Index sample, const SampleBuffers& buffers, Index row) const {
  const Index size = size_of(task_.input);
  io::Picture picture = folder_->decode(subset.in_file(sample));
  if (!buffers.bytes.empty()) {
    prepare(std::move(picture), buffers.variation, buffers.bytes.subspan(row * size, size));
  } else {
    const Floats values = buffers.inputs.subspan(row * size, size);
    const bool divides = task_.byte_scale != ByteScale::kUndivided;
    if (picture.is_deep()) {
      prepare(std::move(picture), buffers.variation, values);
      for (float& value : values) value *= divides ? 1 : 255;
    } else {
      std::vector<std::uint8_t> bytes(size);
      prepare(std::move(picture), buffers.variation, std::span(bytes));
      std::ranges::transform(bytes, values.begin(),
                             [&](float value) { return value / (divides ? 255.0F : 1.0F); });
    }
    normalize(task_.normalization, values);
  }
  if (!buffers.labels.empty()) buffers.labels[row] = label_of(sample);
  if (!buffers.targets.empty() && labelled_)
    buffers.targets[row] = static_cast<float>(label_of(sample));
}

}  // namespace lockstep
