#include "src/convert/keras/description.h"

#include "src/convert/keras/wiring.h"
#include "src/model/graph.h"

namespace lockstep {
namespace {

constexpr size_t kLongestDescription = size_t{8} << 20;
constexpr size_t kMostLayers = 1024;

Shape input_in(const Json& config) {
  for (const char* key : {"batch_shape", "batch_input_shape", "build_input_shape"}) {
    if (!config.contains(key) || !config[key].is_array() || config[key].empty()) continue;
    Shape shape;
    for (auto extent = config[key].begin() + 1; extent != config[key].end(); ++extent) {
      if (extent->is_null()) refuse("its input has an axis of any length. Give --input-shape.");
      shape.push_back(count_in(*extent, 1));
    }
    return shape.empty() ? Shape{1} : shape;
  }
  return {};
}

// The settings that are obeyed or checked below, or that cannot change an output. Any other must be
// off.
constexpr std::string_view kKnownSettings =
    "activation alpha autocast axis batch_input_shape batch_shape center data_format dilation_rate "
    "dtype epsilon filters fused groups "
    "implementation input_dim input_length keepdims kernel_size momentum name negative_slope "
    "offset optional output_dim padding "
    "pool_size rate recurrent_activation renorm_momentum return_sequences scale seed strides "
    "synchronized target_shape "
    "trainable unit_forget_bias units unroll use_bias use_cudnn zero_output_for_mask";

bool is_off(const Json& value) { return value.is_null() || value == false || value == 0; }

// Keras 2 puts the keyword arguments of a call in an object, and Keras 3 under kwargs.
void check_calls(const Json& json, bool are_keywords = false) {
  for (const auto& [key, value] : json.items()) {
    if (are_keywords && !is_off(value))
      refuse("it is called with {}={}, which cannot be imported.", printable(key),
             printable(value.dump()));
    if (value.is_structured() && key != "args")
      check_calls(value, key == "kwargs" || (key == "3" && value.is_object()));
  }
}

void check_policy(const Json& dtype) {
  const Json name = dtype.is_object() ? dtype.at("config").value("name", Json()) : dtype;
  if (name != "float32" && name != "float64" && !dtype.is_null())
    refuse(
        "dtype={} changes its outputs, and cannot be imported. Save the model with the policy "
        "float32.",
        printable(name.dump()));
}

class Translator {
 public:
  Translator(KerasModel& model, const Json& described)
      : model_(model), described_(described), shape_(model.input) {}

  void add_chain(const std::vector<WiredLayer>& chain) {
    for (const WiredLayer& layer : chain) {
      if (layer.branch.empty()) {
        naming(layer.index, [&](const std::string& kind, const std::string& name,
                                const Json& config) { add(kind, name, config); });
      } else {
        add_block(layer);
      }
    }
  }

  // A final sigmoid becomes part of the loss, as a softmax does.
  void finish() {
    if (!model_.loss && !layers_.empty() && layers_.back() == "sigmoid") {
      layers_.pop_back();
      model_.loss = LossKind::kLogistic;
    }
    model_.layers = join(layers_, " ");
  }

 private:
  template <class Work>
  void naming(size_t index, const Work& work) {
    index_ = index;
    const Json& layer = described_.at(index);
    const std::string kind = layer.at("class_name");
    const std::string name = layer.at("config").at("name");
    try {
      if (layer.contains("registered_name") && !layer["registered_name"].is_null() &&
          !layer.value("module", "").starts_with("keras"))
        refuse("it is a class of your own, which cannot be imported.");
      if (model_.loss) refuse("it follows a softmax, which can only be last.");
      if (layer.contains("inbound_nodes")) check_calls(layer["inbound_nodes"]);
      work(kind, name, layer.at("config"));
    } catch (const Error& error) {
      refuse(R"(layer "{}" ({}): {})", printable(name), printable(kind), error.what());
    }
  }

  // Returns the text of a chain that starts with this shape.
  std::string translate_apart(const std::vector<WiredLayer>& chain, const Shape& input) {
    std::vector<std::string> outer = std::exchange(layers_, {});
    shape_ = input;
    add_chain(chain);
    return join(std::exchange(layers_, std::move(outer)), " ");
  }

  void add_block(const WiredLayer& add) {
    const Shape input = shape_;
    const std::string branch = translate_apart(add.branch, input);
    const Shape output = shape_;
    const std::string shortcut = translate_apart(add.shortcut, input);
    naming(add.index, [&](const auto&... /*layer*/) {
      if (output != shape_)
        refuse("it adds {} to {}, and only equal shapes can be imported.", format_shape(output),
               format_shape(shape_));
    });
    layers_.push_back(shortcut.empty()
                          ? fmt::format("residual{{{}}}", branch)
                          : fmt::format("residual{{{} shortcut{{{}}}}}", branch, shortcut));
  }

  void add(const std::string& kind, const std::string& name, const Json& config) {
    using Method = void (Translator::*)();
    static constexpr std::array<Named<Method>, 27> kClasses{{
        {"Activation", &Translator::activation},
        {"AveragePooling1D", &Translator::pool},
        {"AveragePooling2D", &Translator::pool},
        {"BatchNormalization", &Translator::normalization},
        {"Conv1D", &Translator::conv},
        {"Conv2D", &Translator::conv},
        {"Dense", &Translator::dense},
        {"Dropout", &Translator::dropout},
        {"Embedding", &Translator::embedding},
        {"Flatten", &Translator::flatten},
        {"GlobalAveragePooling1D", &Translator::global_pool},
        {"GlobalAveragePooling2D", &Translator::global_pool},
        {"GlobalMaxPooling1D", &Translator::global_pool},
        {"GlobalMaxPooling2D", &Translator::global_pool},
        {"Identity", &Translator::nothing},
        {"InputLayer", &Translator::nothing},
        {"LSTM", &Translator::lstm},
        {"LayerNormalization", &Translator::normalization},
        {"LeakyReLU", &Translator::leaky_relu},
        {"MaxPooling1D", &Translator::pool},
        {"MaxPooling2D", &Translator::pool},
        {"ReLU", &Translator::relu},
        {"Rescaling", &Translator::rescaling},
        {"Reshape", &Translator::reshape},
        {"Softmax", &Translator::softmax},
        {"ZeroPadding1D", &Translator::zero_padding},
        {"ZeroPadding2D", &Translator::zero_padding},
    }};
    const auto* entry = std::ranges::find(kClasses, kind, &Named<Method>::name);
    if (entry == kClasses.end()) refuse("Lockstep cannot import this class of layer.");
    kind_ = kind;
    name_ = name;
    config_ = &config;
    expect("data_format", "channels_last");
    if (kind != "InputLayer") check_policy(config.value("dtype", Json()));
    const std::vector<std::string> known = split(kKnownSettings, ' ');
    for (const auto& [key, value] : config.items()) {
      if (is_off(value) || key.ends_with("_initializer") || std::ranges::count(known, key) > 0)
        continue;
      if (!key.ends_with("_regularizer") && !key.ends_with("_constraint") &&
          !key.ends_with("dropout"))
        refuse("{}={} cannot be imported.", printable(key), printable(value.dump()));
      model_.notes.push_back(fmt::format("{}: {} affects only training, and is not kept.",
                                         printable(name), printable(key)));
    }
    (this->*entry->value)();
  }

  const Json& at(const char* key) const { return config_->at(key); }
  bool flag(const char* key, bool fallback) const { return config_->value(key, fallback); }
  Index count(const char* key) const { return count_in(at(key), 1); }

  void expect(const char* key, const Json& usual) const {
    if (config_->contains(key) && !at(key).is_null() && at(key) != usual)
      refuse("{}={} cannot be imported.", key, printable(at(key).dump()));
  }

  template <class... Args>
  void put(fmt::format_string<Args...> format, Args&&... args) {
    layers_.push_back(fmt::format(format, std::forward<Args>(args)...));
    shape_ = build_graph(layers_.back(), shape_, 1).nodes.back().layer->output_shape();
  }

  void weigh(bool has_gain = true, bool has_bias = true) {
    model_.weighted.push_back({name_, has_gain, has_bias, kind_ == "Conv1D", earlier_of_its_class(),
                               flag("trainable", true)});
  }

  Index earlier_of_its_class() const {
    return std::count_if(described_.begin(), described_.begin() + static_cast<Index>(index_),
                         [&](const Json& layer) { return layer.at("class_name") == kind_; });
  }

  Shape shape() const { return shape_; }

  // A layer for sequences works on an image that is one pixel wide.
  template <class Work>
  void on_images(const Work& work) {
    const bool is_sequence = kind_.ends_with("1D");
    if (is_sequence) put_reshape({shape_.front(), 1, shape_.back()});
    work();
    if (is_sequence) put_reshape({shape_.front(), shape_.back()});
  }

  void put_reshape(const Shape& to) {
    std::vector<std::string> extents;
    for (const Index extent : to) extents.push_back(std::to_string(extent));
    put("reshape({})", join(extents, "x"));
  }

  Sides sides(const char* key) const {
    return {count_in(at(key).at(0), 1), at(key).size() > 1 ? count_in(at(key).at(1), 1) : 1};
  }

  std::string padding() const {
    if (at("padding") != "same") expect("padding", "valid");
    return at("padding").get<std::string>();
  }

  void expect_last_axis() const {
    const Json axis = config_->value("axis", Json(-1));
    const Json only = axis.is_array() && axis.size() == 1 ? axis[0] : axis;
    if (only != -1 && only != shape().size())
      refuse("axis={} cannot be imported: only the last axis can.", printable(axis.dump()));
  }

  void nothing() {}
  void flatten() { put("flatten"); }

  void activation() {
    const Json& name = at("activation");
    if (name == "softmax") return softmax();
    if (name == "relu" || name == "tanh" || name == "sigmoid" || name == "gelu")
      return put("{}", name.get<std::string>());
    if (name == "leaky_relu") return put("leaky_relu(0.2)");
    expect("activation", "linear");
  }

  void softmax() {
    expect_last_axis();
    if (const Shape classes = shape(); size_of(classes) != classes.back())
      refuse("a softmax at each place of {} cannot be imported.", format_shape(classes));
    model_.loss = LossKind::kSoftmax;
  }

  void relu() {
    expect("max_value", nullptr);
    const double slope = config_->value("negative_slope", 0.0);
    slope == 0 ? put("relu") : put("leaky_relu({})", slope);
  }

  void leaky_relu() {
    put("leaky_relu({})",
        at(config_->contains("alpha") ? "alpha" : "negative_slope").get<double>());
  }

  void rescaling() {
    if (!at("scale").is_number() || !at("offset").is_number())
      refuse("only one scale and one offset for all channels can be imported.");
    put("rescale({}, {})", at("scale").get<double>(), at("offset").get<double>());
  }

  void dropout() { put("dropout({})", at("rate").get<double>()); }

  void reshape() {
    Shape to;
    for (const Json& extent : at("target_shape"))
      to.push_back(extent == -1 ? 0 : count_in(extent, 1));
    Index rest = size_of(shape());
    for (const Index extent : to) rest /= std::max<Index>(1, extent);
    std::ranges::replace(to, 0, rest);
    put_reshape(to);
  }

  void dense() {
    put("dense({}, bias={})", count("units"), flag("use_bias", true));
    weigh();
    activation();
  }

  void conv() {
    expect("dilation_rate", kind_ == "Conv1D" ? Json::array({1}) : Json::array({1, 1}));
    expect("groups", 1);
    on_images([&] {
      const Sides size = sides("kernel_size");
      const bool is_causal = at("padding") == "causal";
      if (is_causal) put("zeropad(top={})", size[0] - 1);
      std::string pad = is_causal ? "valid" : padding();
      // Only a pad in numbers lets a kernel be larger than its image.
      if (pad == "same" && shape_.size() == 3 && (size[0] > shape_[0] || size[1] > shape_[1]) &&
          size[0] * size[1] % 2 == 1 && sides("strides") == Sides{1, 1})
        pad = to_spec(Sides{size[0] / 2, size[1] / 2});
      put("conv({}, {}, stride={}, pad={}, bias={})", count("filters"), to_spec(size),
          to_spec(sides("strides")), pad, flag("use_bias", true));
    });
    weigh();
    activation();
  }

  void zero_padding() {
    const Json pads = kind_.ends_with("1D") ? Json::array({at("padding"), {0, 0}}) : at("padding");
    const auto pad = [&](size_t axis, size_t end) { return count_in(pads.at(axis).at(end), 0); };
    on_images([&] { put("zeropad({}, {}, {}, {})", pad(0, 0), pad(0, 1), pad(1, 0), pad(1, 1)); });
  }

  void pool() {
    on_images([&] {
      put("{}pool({}, stride={}, pad={})", kind_.starts_with("Max") ? "max" : "avg",
          to_spec(sides("pool_size")), to_spec(sides("strides")), padding());
    });
  }

  void global_pool() {
    Shape kept(shape().size(), 1);
    put("globalpool(max={})", kind_.starts_with("GlobalMax"));
    if (flag("keepdims", false)) put_reshape(with_last_axis(kept, shape().back()));
  }

  void normalization() {
    expect_last_axis();
    const double epsilon = at("epsilon").get<double>();
    if (kind_ == "LayerNormalization") {
      put("layernorm(eps={})", epsilon);
    } else {
      put("batchnorm(eps={}, momentum={:.6g})", epsilon,
          1 - at("momentum").get<double>());  // Keras weights the old value.
    }
    weigh(flag("scale", true), flag("center", true));
  }

  void embedding() {
    put("embedding({}, tokens={})", count("output_dim"), count("input_dim"));
    weigh();
  }

  void lstm() {
    expect("activation", "tanh");
    expect("recurrent_activation", "sigmoid");
    put("lstm({}, last={})", count("units"), !flag("return_sequences", false));
    weigh(true, flag("use_bias", true));
  }

  KerasModel& model_;
  const Json& described_;
  std::vector<std::string> layers_;
  Shape shape_;  // After those.
  size_t index_ = 0;
  std::string kind_;
  std::string name_;
  const Json* config_ = nullptr;
};

KerasModel translate(const Json& description, const Shape& input) {
  const std::string family = description.at("class_name");
  if (family != "Sequential" && family != "Functional" && family != "Model")
    refuse("it is a {}, and only Sequential and Functional models can be imported.",
           printable(family));
  const Json& config = description.at("config");
  const Json& layers = config.is_array() ? config : config.at("layers");
  if (layers.size() > kMostLayers)
    refuse("it has more than the limit of {} layers.", with_commas(kMostLayers));
  KerasModel model{.input = input};
  if (model.input.empty()) model.input = input_in(layers.at(0).at("config"));
  if (model.input.empty()) model.input = input_in(config);
  if (model.input.empty()) refuse("it does not say the shape of its input. Give --input-shape.");
  check_size(model.input);
  Translator translator(model, layers);
  translator.add_chain(wire_keras_layers(
      layers, config.contains("output_layers") ? config["output_layers"] : Json()));
  translator.finish();
  // A classifier that gives logits shows what it is only by the loss that it was compiled with.
  const std::string loss =
      description.contains("compile_config") && description["compile_config"].contains("loss")
          ? description["compile_config"]["loss"].dump()
          : "";
  if (!model.loss && loss.find("rossentropy") != std::string::npos)
    model.loss = loss.find("inary") != std::string::npos ? LossKind::kLogistic : LossKind::kSoftmax;
  return model;
}

}  // namespace

KerasModel translate_keras(std::string_view json, const Shape& input) {
  if (json.size() > kLongestDescription)
    refuse("its description is longer than the limit of {}.", format_bytes(kLongestDescription));
  try {
    return translate(parse_json(json), input);
  } catch (const Json::exception& error) {
    refuse("its description is damaged: {}", printable(error.what()));
  }
}

}  // namespace lockstep
