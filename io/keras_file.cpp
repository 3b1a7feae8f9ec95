#include "io/keras_file.h"

#include <algorithm>

#include "io/array.h"
#include "io/encoding.h"
#include "io/hdf5.h"
#include "io/zip_file.h"
#include "ops/base/machine.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

using hdf5::Handle;

NamedArray read_weights(const Handle& file, const std::string& path, const std::string& file_name) {
  const Array array = hdf5_array(file, path, fmt::format("{}:/{}", file_name, printable(path)), {});
  const Index size = array.sample_size();
  if (array.samples() * size > available_host_bytes() / 16)
    refuse("{} does not fit in memory.", array.name());
  NamedArray weights{path, array.sample_shape(), std::vector<float>(array.samples() * size)};
  weights.shape.insert(weights.shape.begin(), array.samples());
  for (Index row = 0; row < array.samples(); ++row)
    array.read(row, Floats(weights.values).subspan(row * size, size));
  return weights;
}

// A list that is too long for one attribute is cut into NAME0, NAME1 and so on.
std::vector<std::string> long_list(const Handle& group, const std::string& name) {
  if (hdf5::has_attribute(group, name.c_str())) return hdf5::texts_attribute(group, name.c_str());
  std::vector<std::string> all;
  for (int part = 0; hdf5::has_attribute(group, (name + std::to_string(part)).c_str()); ++part)
    std::ranges::copy(hdf5::texts_attribute(group, (name + std::to_string(part)).c_str()),
                      std::back_inserter(all));
  return all;
}

void read_listed_layers(const Handle& file, const std::string& root, KerasFile& keras) {
  for (const std::string& name : long_list(hdf5::open_object(file, root), "layer_names")) {
    const std::string folder = root.empty() ? name : fmt::format("{}/{}", root, name);
    KerasFile::Layer layer{name};
    for (const std::string& weight : long_list(hdf5::open_object(file, folder), "weight_names"))
      layer.weights.push_back(read_weights(file, fmt::format("{}/{}", folder, weight), keras.name));
    if (!layer.weights.empty()) keras.layers.push_back(std::move(layer));
  }
}

// Shorter names go first, so that dense_2 comes before dense_10.
void read_layers_by_class(const Handle& file, std::vector<std::string> paths, KerasFile& keras) {
  keras.is_named_by_class = true;
  std::ranges::sort(paths, {},
                    [](const std::string& path) { return std::pair(path.size(), path); });
  for (const std::string& path : paths) {
    const std::vector<std::string> parts = split(path, '/');
    if (parts[0] == "optimizer" || parts[0] == "metrics" || parts[0].starts_with("_compile") ||
        std::ranges::count(parts, "seed_generator") > 0)
      continue;
    if (parts.size() < 4 || (parts[0] != "layers" && parts[0] != "_layer_checkpoint_dependencies"))
      refuse(
          "{} holds /{}, which is not in a list of Keras layers. Only Sequential and Functional "
          "models can be imported.",
          keras.name, printable(path));
    auto layer = std::ranges::find(keras.layers, parts[1], &KerasFile::Layer::name);
    if (layer == keras.layers.end()) layer = keras.layers.insert(layer, {parts[1]});
    layer->weights.push_back(read_weights(file, path, keras.name));
  }
}

void read_hdf5(const Handle& file, KerasFile& keras) {
  if (hdf5::has_attribute(file, "format"))
    refuse("{} is a Lockstep checkpoint already, or is not from Keras.", keras.name);
  if (hdf5::has_attribute(file, "model_config")) {
    keras.config = hdf5::text_attribute(file, "model_config");
    read_listed_layers(file, "model_weights", keras);
  } else if (!long_list(file, "layer_names").empty()) {
    read_listed_layers(file, "", keras);
  } else {
    read_layers_by_class(file, hdf5::datasets_in(file), keras);
  }
}

Path weights_beside(const Path& description) {
  const std::string stem = description.stem();
  for (const std::string& name : {stem + ".weights.h5", stem + ".h5", stem + "_weights.h5",
                                  stem + "-weights.h5", std::string("model.weights.h5")}) {
    if (exists(description.parent_path() / name)) return description.parent_path() / name;
  }
  refuse("{} describes a model, and no {}.weights.h5 lies beside it. Give --weights.",
         description.string(), stem);
}

}  // namespace

KerasFile read_keras_file(const Path& path, const Path& weights) {
  if (folded(path.extension().string()) == ".json") {
    const Mapping description = Mapping::of_file(path);
    KerasFile keras = read_keras_file(weights.empty() ? weights_beside(path) : weights);
    keras.name = fmt::format("{} with {}", path.string(), keras.name);
    keras.config = description.text();
    return keras;
  }
  if (!weights.empty())
    refuse("--weights goes with a .json description, and {} is none.", path.string());
  KerasFile keras{path.string()};
  if (std::filesystem::is_directory(path))
    refuse("{} is a folder, perhaps a SavedModel. Save the model as .keras or .h5.", keras.name);
  const Mapping contents = Mapping::of_file(path);
  const hdf5::Lock lock;
  try {
    if (contents.text().starts_with("PK")) {
      const ZipFile archive(path);
      keras.config = archive.unpack("config.json").text();
      read_hdf5(hdf5::open_image(archive.unpack("model.weights.h5").bytes()), keras);
    } else if (hdf5::is_hdf5(contents.text())) {
      read_hdf5(hdf5::open_file(path), keras);
    } else {
      refuse("{} is neither an HDF5 file nor a .keras archive. {}", keras.name,
             advice_on(contents.text()));
    }
  } catch (const hdf5::Failure& failure) {
    refuse("{} is damaged, or not from Keras: {}.", keras.name, failure.what());
  }
  if (keras.layers.empty()) refuse("{} holds no Keras weights.", keras.name);
  return keras;
}

}  // namespace lockstep::io
