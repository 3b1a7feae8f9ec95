#include "src/data/picture_dataset.h"

#include <cmath>
#include <future>

#include "io/digest.h"
#include "io/encoding.h"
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

// By the weights of ITU-R BT.601.
void rgb_to_grey(std::vector<std::uint8_t>& values) {
  for (size_t pixel = 0; 3 * pixel < values.size(); ++pixel)
    values[pixel] = (299 * values[3 * pixel] + 587 * values[3 * pixel + 1] +
                     114 * values[3 * pixel + 2] + 500) /
                    1000;
  values.resize(values.size() / 3);
}

}  // namespace

PictureDataset::PictureDataset(const io::Path& path, bool labelled)
    : folder_(std::make_shared<io::PictureFolder>(path, labelled)),
      labelled_(labelled),
      subset(std::ssize(folder_->files)) {
  std::string text = fmt::format("{}: {}", path.string(), count_of(size(), "picture"));
  if (labelled)
    text += fmt::format(" in {}: {}", count_of(std::ssize(classes()), "subfolder"),
                        printable(join(classes(), ", ")));
  if (const std::vector<std::string>& others = folder_->left_out; !others.empty())
    text += fmt::format("; left out {}: {}", count_of(std::ssize(others), "other file"),
                        printable(join(others, ", ")));
  findings = {text};
}

std::vector<std::string> PictureDataset::classes() const {
  std::vector<std::string> names = folder_->subfolders;
  for (std::string& name : names) name = io::as_utf8(name);
  return names;
}

std::vector<std::string> PictureDataset::file_names() const {
  std::vector<std::string> names(size());
  for (Index sample = 0; sample < size(); ++sample)
    names[sample] = io::as_utf8(folder_->files[subset.in_file(sample)].name);
  return names;
}

Sides PictureDataset::common_size() const {
  const Index count = std::ssize(folder_->files);
  const io::Picture first = folder_->decode(0);
  for (Index file = 0; file < count; file += ceil_div(count, 32)) {
    if (sides_of(folder_->decode(file)) != sides_of(first))
      refuse("the pictures in {} differ in size. Give the size to train on, as in --crop 224.",
             folder_->root.string());
  }
  return {first.height, first.width};
}

bool PictureDataset::is_small() const {
  Index bytes = 0;
  for (const io::PictureFolder::File& file : folder_->files)
    bytes += std::max<Index>(4096, file.bytes);
  return bytes <= Index{32} << 20;
}

std::string PictureDataset::digest() const {
  io::Digest digest;
  const bool reads = is_small();
  for (Index file = 0; file < std::ssize(folder_->files); ++file) {
    digest.add(fmt::format("{}//{}/", folder_->files[file].name, folder_->files[file].bytes));
    if (reads) digest.add(folder_->contents(file));
  }
  return digest.hex();
}

void PictureDataset::check_pictures(bool always, int threads) const {
  constexpr size_t kMostNamed = 20;
  if (!always && !is_small()) return;
  const auto check = [&](int part) {
    std::vector<std::string> faults;
    const Range own = piece_of({0, std::ssize(folder_->files)}, part, threads);
    for (Index file = own.begin; file < own.end; ++file) {
      try {
        folder_->decode(file);
      } catch (const Error& error) {
        faults.emplace_back(error.what());
      }
    }
    return faults;
  };
  std::vector<std::future<std::vector<std::string>>> parts(threads);
  for (int part = 0; part < threads; ++part)
    parts[part] = std::async(std::launch::async, check, part);
  std::vector<std::string> faults;
  for (auto& part : parts) std::ranges::move(part.get(), std::back_inserter(faults));
  if (faults.empty()) return;
  refuse("{}{}", join(std::span(faults).first(std::min(kMostNamed, faults.size())), "\n  "),
         faults.size() > kMostNamed ? fmt::format("\n  and {} more.", faults.size() - kMostNamed)
                                    : "");
}

// A model without names of classes takes folders that are named by number, or all in their order.
void PictureDataset::match_classes() {
  if (!task_.classifies())
    refuse(
        "a folder of pictures gives each one class, which needs --loss softmax, or logistic with "
        "one output.");
  const std::vector<std::string> known = task_.class_names();
  const std::vector<std::string> own = classes();
  std::map<std::string_view, Index> numbers;
  for (const std::string& name : known) numbers.emplace(name, std::ssize(numbers));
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
      !(input.size() == 2 || (input.size() == 3 && (input[2] == 1 || input[2] == 3))))
    refuse("{} holds pictures, and the model takes {}.", folder_->root.string(),
           task.vocabulary ? "text"
           : task.schema   ? "rows of a table"
                           : "samples of shape " + format_shape(input));
  task_ = task;
  if (labelled_) match_classes();
}

Index PictureDataset::label_of(Index sample) const {
  return labelled_ ? labels_[folder_->files[subset.in_file(sample)].subfolder] : ops::kNoLabel;
}

void PictureDataset::read_pixels(Index sample, std::optional<Key> variation,
                                 std::span<std::uint8_t> out) const {
  const io::Picture picture = folder_->decode(subset.in_file(sample));
  const Sides size{task_.input[0], task_.input[1]};
  const Cutout cutout = !variation ? covering_cutout(picture, size, task_.centre_share, {})
                        : augmentation.resizes ? random_cutout(picture, size, variation->with(0))
                                               : covering_cutout(picture, size, task_.centre_share,
                                                                 variation->with(0));
  std::vector<std::uint8_t> scaled(3 * size[0] * size[1]);
  resize(picture, cutout, size, scaled);
  if (scaled.size() != out.size()) rgb_to_grey(scaled);
  crop_image<std::uint8_t>(scaled, task_.input, augmentation, variation, out, task_.input);
}

void PictureDataset::read(Index sample, const SampleBuffers& buffers, Index row) const {
  const Index size = size_of(task_.input);
  if (!buffers.bytes.empty()) {
    read_pixels(sample, buffers.variation, buffers.bytes.subspan(row * size, size));
  } else {
    std::vector<std::uint8_t> bytes(size);
    read_pixels(sample, buffers.variation, bytes);
    const Floats values = buffers.inputs.subspan(row * size, size);
    const float divisor = has_bytes() ? 255 : 1;
    std::ranges::transform(bytes, values.begin(), [&](float value) { return value / divisor; });
    normalize(task_.normalization, values);
  }
  if (!buffers.labels.empty()) buffers.labels[row] = label_of(sample);
  if (!buffers.targets.empty() && labelled_)
    buffers.targets[row] = static_cast<float>(label_of(sample));
}

}  // namespace lockstep
