#include "src/convert/huggingface/resnet.h"

#include <fmt/ranges.h>

#include <set>

#include "io/json.h"
#include "io/text_file.h"
#include "src/checkpoint/saved_model.h"
#include "src/convert/huggingface/config.h"
#include "src/convert/huggingface/weight_files.h"
#include "src/job/shared_errors.h"

namespace lockstep::huggingface {
namespace {

using Config = nlohmann::json;

// A convolution and its batchnorm, by the names of their modules.
struct UnitNames {
  const char* conv;
  const char* norm;
};

// How a library names the parts of a ResNet. Their sizes and numbers are those of the tensors.
struct ResNetFamily {
  UnitNames stem;
  const char* block;  // With its stage and its number in that.
  UnitNames unit;     // With its number in the block.
  UnitNames shortcut;
  const char* head;
  int first_number;  // Of stages and units.
};

constexpr ResNetFamily kTransformersResNet{
    {"resnet.embedder.embedder.convolution", "resnet.embedder.embedder.normalization"},
    "resnet.encoder.stages.{}.layers.{}.",
    {"layer.{}.convolution", "layer.{}.normalization"},
    {"shortcut.convolution", "shortcut.normalization"},
    "classifier.1",
    0};
constexpr ResNetFamily kTimmResNet{
    {"conv1", "bn1"}, "layer{}.{}.", {"conv{}", "bn{}"}, {"downsample.0", "downsample.1"}, "fc", 1};

// Others differ in ways that their tensors do not all show.
constexpr std::array kTimmArchitectures{"resnet18",  "resnet26",        "resnet34",
                                        "resnet50",  "resnet101",       "resnet152",
                                        "resnet200", "wide_resnet50_2", "wide_resnet101_2"};

// What a config says beside the tensors.
struct ResNetOptions {
  const ResNetFamily* family;
  bool first_stage_strides = false;
  bool first_unit_strides = false;  // In a bottleneck. Otherwise the second does.
  Task task;
};

Index side_in(const Config& value) { return cli::parse_whole(value.dump(), 1, 1 << 14); }

void read_timm(const Config& config, ResNetOptions& own) {
  const std::string architecture = config.at("architecture");
  if (std::ranges::count(kTimmArchitectures, architecture) == 0)
    refuse("of timm's models Lockstep takes {}, and not {}.", fmt::join(kTimmArchitectures, ", "),
           printable(architecture));
  const Config& images = config.at("pretrained_cfg");
  require(config, "global_pool", "avg");
  require(images, "crop_mode", "center");
  for (const auto& entry : io::member(config, "model_args").items()) {
    if (!entry.key().starts_with("drop_") && entry.key() != "in_chans" &&
        entry.key() != "num_classes")
      refuse("model_args has {}, which Lockstep does not follow.", printable(entry.key()));
  }
  Task& task = own.task;
  task.input = {side_in(images.at("input_size").at(1)), side_in(images["input_size"].at(2))};
  task.centre_share = images.value("crop_pct", 0.875);
  const std::string filter = images.value("interpolation", "bicubic");
  if (filter != "bilinear") require(images, "interpolation", "bicubic");
  task.scaling = {Scaling::Way::kTimm, filter == "bicubic"};
  task.normalization = {images.at("mean"), images.at("std")};
  if (io::member(config, "label_names").is_array()) {
    for (const Config& name : config["label_names"])
      task.classes.push_back(name.is_string() ? name.get<std::string>() : name.dump());
  }
}

// The defaults are those of ConvNextImageProcessor, which ResNets use.
void read_preprocessor(const Config& images, Task& task) {
  constexpr Index kSmallestUncropped = 384;
  const Config size = images.value("size", Config(kSmallestUncropped));
  const bool has_sides = size.contains("height") && size.contains("width");
  const Index edge =
      side_in(size.is_object() ? size.at(has_sides ? "height" : "shortest_edge") : size);
  task.input = {edge, has_sides ? side_in(size["width"]) : edge};
  const Config& share = io::member(images, "crop_pct");
  const bool crops = !has_sides && edge < kSmallestUncropped && images.value("do_resize", true);
  if (crops) task.centre_share = share.is_null() ? 0.875 : share.get<double>();
  const bool is_bilinear = io::member(images, "resample") == 2;  // These are Pillow's numbers.
  if (!is_bilinear) require(images, "resample", 3);
  task.scaling = {crops ? Scaling::Way::kTransformers : Scaling::Way::kStretched, !is_bilinear};
  if (images.value("do_center_crop", Config()) == true && images.contains("crop_size"))
    refuse("it has a crop_size, and Lockstep takes only size and crop_pct.");
  if (!images.value("do_rescale", true)) task.byte_scale = ByteScale::kUndivided;
  if (std::abs(images.value("rescale_factor", 1 / 255.0) * 255 - 1) > 1e-6)
    refuse("its rescale_factor is not 1 / 255.");
  const auto per_channel = [&](const char* key) {
    const Config value = images.value(key, Config(0.5));
    return value.is_array() ? value.get<std::vector<float>>() : std::vector{value.get<float>()};
  };
  if (images.value("do_normalize", true))
    task.normalization = {per_channel("image_mean"), per_channel("image_std")};
}

ResNetOptions options_in(const io::Path& folder, const Config& config, const Job& job) {
  const bool is_timm = config.contains("pretrained_cfg");
  ResNetOptions own{is_timm ? &kTimmResNet : &kTransformersResNet};
  own.task.byte_scale = ByteScale::kDivided;
  io::blaming(folder / kConfigName, [&] {
    if (is_timm) return read_timm(config, own);
    require(config, "hidden_act", "relu");
    own.first_stage_strides = config.value("downsample_in_first_stage", false);
    own.first_unit_strides = config.value("downsample_in_bottleneck", false);
    const Config& labels = io::member(config, "id2label");
    for (size_t i = 0; i < labels.size(); ++i)
      own.task.classes.push_back(labels.at(std::to_string(i)));
    require(config, "problem_type", "single_label_classification");
  });
  if (is_timm) return own;
  const io::Path path = folder / "preprocessor_config.json";
  if (!exists(path)) {
    note(job,
         "the folder has no preprocessor_config.json, so pictures are prepared as for ImageNet.");
    own.task.input = {224, 224};
    own.task.centre_share = 0.875;
    own.task.scaling = {Scaling::Way::kTransformers, true};
    own.task.normalization = {{0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}};
    return own;
  }
  const Config images = io::parse_json_object(io::read_whole_text(path, Index{1} << 20), path);
  io::blaming(path, [&] { read_preprocessor(images, own.task); });
  return own;
}

// Writes the model's text, and lists the tensors of each parameter in the model's order.
class ResNetReader {
 public:
  ResNetReader(const WeightFiles& weights, const ResNetOptions& options)
      : weights_(weights), options_(options), family_(*options.family) {
    spec = unit("", family_.stem, 0, 2) + " relu maxpool(3, stride=2, pad=1)";
    for (int stage = 0; has_unit(block_name(stage, 0), 0); ++stage) {
      for (int number = 0; has_unit(block_name(stage, number), 0); ++number) {
        const bool strides = number == 0 && (stage > 0 || options.first_stage_strides);
        spec += block(block_name(stage, number), strides ? 2 : 1);
      }
    }
    const std::string head = family_.head;
    spec += fmt::format(" globalpool dense({})", shape_of(head + ".weight", 2)[0]);
    sources.insert(sources.end(), {{head + ".weight"}, {head + ".bias"}});
  }

  const Shape& shape_of(const std::string& name, size_t axes) const {
    if (!weights_.tensors().contains(name)) refuse("it lacks the tensor {}.", name);
    const Shape& shape = weights_.entry(name).shape;
    if (shape.size() != axes) refuse("the tensor {} has the shape {}.", name, format_shape(shape));
    return shape;
  }

  std::string spec;
  std::vector<std::vector<std::string>> sources;

 private:
  std::string numbered(const char* pattern, int number) const {
    return fmt::format(fmt::runtime(pattern), family_.first_number + number);
  }
  std::string block_name(int stage, int number) const {
    return fmt::format(fmt::runtime(family_.block), family_.first_number + stage, number);
  }
  bool has_unit(const std::string& block, int number) const {
    return weights_.tensors().contains(block + numbered(family_.unit.conv, number) + ".weight");
  }

  std::string unit(const std::string& block, UnitNames names, int number, int stride) {
    const std::string weight = block + numbered(names.conv, number) + ".weight";
    const std::string norm = block + numbered(names.norm, number);
    const Shape& shape = shape_of(weight, 4);
    sources.insert(sources.end(), {{weight}, {norm + ".weight"}, {norm + ".bias"}});
    sources.push_back({norm + ".running_mean", norm + ".running_var"});
    return fmt::format("conv({}, {}, stride={}, pad={}, bias=false) batchnorm", shape[0], shape[2],
                       stride, shape[2] / 2);
  }

  std::string block(const std::string& name, int stride) {
    const int strided = has_unit(name, 2) && !options_.first_unit_strides ? 1 : 0;
    std::vector<std::string> units;
    for (int number = 0; has_unit(name, number); ++number)
      units.push_back(unit(name, family_.unit, number, number == strided ? stride : 1));
    std::string body = join(units, " relu ");
    if (weights_.tensors().contains(name + family_.shortcut.conv + ".weight"))
      body += fmt::format(" shortcut{{{}}}", unit(name, family_.shortcut, 0, stride));
    return fmt::format(" residual{{{}}} relu", body);
  }

  const WeightFiles& weights_;
  const ResNetOptions& options_;
  const ResNetFamily& family_;
};

// PyTorch has a matrix as [out, in], and a kernel as [out, in, height, width].
io::NamedArray array_from(const Parameter& parameter, const std::vector<std::string>& names,
                          const ResNetReader& reader, const WeightFiles& weights) {
  const Shape& ours = parameter.shape;
  const bool is_product = names.size() == 1 && ours.size() > 1;
  Shape expected{ours.back()};
  if (is_product) {
    expected.push_back(ours[ours.size() - 2]);
    expected.insert(expected.end(), ours.begin(), ours.end() - 2);
  }
  std::vector<float> theirs(size_of(ours));
  const Index each = size_of(expected);
  for (Index first = 0; const std::string& name : names) {
    if (const Shape& shape = reader.shape_of(name, expected.size()); shape != expected)
      refuse("the tensor {} has the shape {}, and its place needs {}.", name, format_shape(shape),
             format_shape(expected));
    weights.read(name, each, {0, 1}, {0, each}, Floats(theirs).subspan(first, each));
    first += each;
  }
  io::NamedArray array{"model/" + parameter.name, ours, theirs};
  const Index outputs = expected[0];
  const Index inputs = is_product ? expected[1] : 1;
  const Index taps = each / (outputs * inputs);
  for (Index i = 0; is_product && i < each; ++i)
    array.values[i] =
        theirs[(i % outputs * inputs + i / outputs % inputs) * taps + i / (outputs * inputs)];
  return array;
}

void complete(Task& task, Index channels, Index outputs) {
  task.input.push_back(channels);
  task.outputs = outputs;
  task.crops = true;
  task.pretrained = std::make_shared<Pretrained>(Pretrained{.longest_context = Index{1} << 20});
  if (task.classes.empty()) task.classes = task.class_names();
  if (std::ssize(task.classes) != outputs || outputs < 2)
    refuse("it names {} classes, and has {}.", task.classes.size(), count_of(outputs, "output"));
  if (!(task.centre_share >= 0.5 && task.centre_share <= 1))
    refuse("its crop_pct of {} does not lie from 0.5 to 1.", task.centre_share);
  for (std::vector<float>* values : {&task.normalization.mean, &task.normalization.deviation}) {
    if (values->size() == 1) values->resize(channels, values->front());
    if (!values->empty() && std::ssize(*values) != channels)
      refuse("it takes {}, and has a mean or a deviation for {}.", count_of(channels, "channel"),
             values->size());
  }
  if (std::ranges::count(task.normalization.deviation, 0) > 0) refuse("a deviation is 0.");
}

}  // namespace

bool describes_image_model(const Config& config) {
  return config.contains("pretrained_cfg") || io::member(config, "model_type") == "resnet";
}

void import_resnet(const Job& job, const io::Path& folder, const Config& config,
                   const io::Path& out) {
  const ResNetOptions options = options_in(folder, config, job);
  const WeightFiles weights(folder);
  SavedModel saved{.task = options.task, .evaluation_block = 16};
  io::Checkpoint checkpoint{.kind = "weights"};
  const Index parameters = io::blaming(folder, [&] {
    const ResNetReader reader(weights, options);
    complete(saved.task, reader.shape_of(reader.sources.front().front(), 4)[1],
             reader.shape_of(reader.sources.back().front(), 1)[0]);
    const Model model = saved.task.build_model(reader.spec);
    if (model.parameters().all().size() != reader.sources.size())
      refuse("a block changes its shape, and has no shortcut.");
    std::set<std::string> used;
    for (const Parameter* parameter : model.parameters().all()) {
      const std::vector<std::string>& names = reader.sources[checkpoint.arrays.size()];
      checkpoint.arrays.push_back(array_from(*parameter, names, reader, weights));
      used.insert(names.begin(), names.end());
    }
    for (const auto& entry : weights.tensors()) {
      if (!used.contains(entry.first) && !entry.first.ends_with(".num_batches_tracked"))
        refuse("the tensor {} has no place in a plain ResNet.", printable(entry.first));
    }
    saved.settings = {
        {"model", model.canonical_spec()}, {"loss", "softmax"}, {"precision", "fp32"}};
    return model.parameters().count();
  });
  saved.write_to(checkpoint);
  io::write_checkpoint(out, checkpoint);
  print_out("wrote {}: {}, for pictures of {}x{} in {} classes\n", out.string(),
            count_of(parameters, "parameter"), saved.task.input[0], saved.task.input[1],
            with_commas(saved.task.outputs));
}

}  // namespace lockstep::huggingface
