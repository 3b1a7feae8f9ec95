#include "src/convert/huggingface/architecture.h"

namespace lockstep::huggingface {
namespace {

std::string attention_spec(const AttentionArguments& own) {
  return fmt::format("attention({}, causal={}, bias={}, kv_heads={}, head_size={}{}{})", own.heads,
                     own.causal, own.bias, own.kv_heads, own.head_size,
                     own.qkv_bias && !own.bias ? ", qkv_bias=true" : "", own.rope.canonical_spec());
}

// Lists the layers as they run, in a form that leaves out what makes no difference to an export:
// dropout, and all that the parameters' names and shapes tell.
void unfold(const std::vector<LayerSpec>& layers, Index width, std::vector<std::string>& steps) {
  for (const LayerSpec& layer : layers) {
    LayerArguments arguments(layer, 0);
    if (layer.kind == "repeat") {
      for (Index left = arguments.size("times"); left > 0; --left) unfold(layer.body, width, steps);
    } else if (layer.kind == "residual") {
      steps.emplace_back("residual{");
      unfold(layer.body, width, steps);
      steps.emplace_back("}");
    } else if (layer.kind == "attention") {
      const AttentionArguments own = AttentionArguments::from(arguments, width);
      steps.push_back(fmt::format("attention({}, causal={}, kv_heads={}, head_size={}{})",
                                  own.heads, own.causal, own.kv_heads, own.head_size,
                                  own.rope.canonical_spec()));
    } else if (layer.kind == "layernorm" || layer.kind == "rmsnorm") {
      steps.push_back(
          fmt::format("{}(eps={})", layer.kind, arguments.number("eps", cli::kPositive, 1e-5)));
    } else if (layer.kind == "gelu") {
      steps.emplace_back(arguments.boolean("approx", false) ? "gelu(approx=true)" : "gelu");
    } else if (layer.kind != "dropout") {
      steps.push_back(layer.kind);
    }
  }
}

const LayerSpec* first_of(const std::vector<LayerSpec>& layers,
                          std::initializer_list<std::string_view> kinds) {
  for (const LayerSpec& layer : layers) {
    if (std::ranges::count(kinds, layer.kind) > 0) return &layer;
    if (const LayerSpec* inner = first_of(layer.body, kinds)) return inner;
  }
  return nullptr;
}

const Parameter* parameter_named(const Model& model, std::string_view name) {
  const std::vector<Parameter*>& all = model.parameters().all();
  const auto found = std::ranges::find(all, name, &Parameter::name);
  return found == all.end() ? nullptr : *found;
}

// Takes each size from the first layer that has it. check_same_model looks at the others.
Architecture guess(const Model& model, const std::vector<LayerSpec>& layers, Index context) {
  const LayerSpec* attention = first_of(layers, {"attention"});
  const LayerSpec* norm = first_of(layers, {"layernorm", "rmsnorm"});
  const bool is_gpt2 = !model.has("swiglu");
  const Parameter* down = parameter_named(
      model, is_gpt2 ? "residual_2/dense_2/weight" : "residual_2/swiglu_1/down/weight");
  if (layers.front().kind != "embedding" || attention == nullptr || norm == nullptr ||
      down == nullptr)
    refuse("it is no stack of blocks of attention and an MLP.");
  const Shape& table = model.parameters().all().front()->shape;
  LayerArguments of_attention(*attention, 0);
  Architecture own{.vocabulary = table[0],
                   .context = context,
                   .width = table[1],
                   .layers = std::ranges::count(model.nodes(), "attention", &Node::word),
                   .mlp_width = down->shape.front(),
                   .attention = AttentionArguments::from(of_attention, table[1]),
                   .epsilon = LayerArguments(*norm, 0).number("eps", cli::kPositive, 1e-5),
                   .mlp_bias = parameter_named(model, "residual_2/swiglu_1/down/bias") != nullptr,
                   .is_tied = parameter_named(model, "dense_1/weight") == nullptr};
  AttentionArguments& heads = own.attention;
  heads.causal = true;
  if (!is_gpt2) {
    own.family = heads.qkv_bias && !heads.bias && !own.mlp_bias ? Family::kQwen2 : Family::kLlama;
    if (own.family == Family::kLlama) heads.bias = heads.qkv_bias;
    if (heads.rope.theta == 0) refuse("its attention lacks rope=THETA.");
    if (own.family == Family::kLlama && own.width % heads.heads != 0)
      refuse("transformers needs a width that the {} heads divide.", heads.heads);
    return own;
  }
  heads = {heads.heads, true, true, heads.heads, std::max<Index>(1, own.width / heads.heads), true};
  const LayerSpec* activation = first_of(layers, {"gelu", "relu"});
  std::vector<std::string> canonical_spec;
  unfold({activation != nullptr ? *activation : LayerSpec{"gelu"}}, own.width, canonical_spec);
  own.activation = canonical_spec.front();
  if (const Parameter* positions = parameter_named(model, "positions_1/weight"))
    own.context = positions->shape.front();
  return own;
}

// A bias that only the other has is no difference, since it can be zero.
void check_same_model(const Model& model, const std::vector<LayerSpec>& layers,
                      const Architecture& own) {
  const std::string_view family = own.family == Family::kGpt2 ? "GPT-2" : "Llama";
  std::vector<std::string> ours;
  std::vector<std::string> theirs;
  unfold(layers, own.width, ours);
  unfold(parse_model(own.canonical_spec()), own.width, theirs);
  const auto [our, their] = std::ranges::mismatch(ours, theirs);
  if (our != ours.end() || their != theirs.end())
    refuse("it has {} where {} has {}.", our == ours.end() ? "its end" : *our, family,
           their == theirs.end() ? "its end" : *their);
  const Model other(own.canonical_spec(), {1}, own.vocabulary, std::vector<Index>(own.vocabulary));
  for (const Parameter* parameter : model.parameters().all()) {
    const Parameter* same = parameter_named(other, parameter->name);
    if (same == nullptr)
      refuse("{} has no place for {}. Train with bias=false there.", family, parameter->name);
    if (same->shape != parameter->shape)
      refuse("{} has the shape {}, where {} needs {}.", parameter->name,
             format_shape(parameter->shape), family, format_shape(same->shape));
  }
}

class PlaceList {
 public:
  PlaceList(std::string prefix, bool is_transposed)
      : prefix_(std::move(prefix)), is_transposed_(is_transposed) {}

  void table(const std::string& name, const std::string& layer, Index rows, Index width) {
    places.push_back({prefix_ + name + ".weight", layer + "/weight", rows, {0, width}});
  }
  void norm(const std::string& name, const std::string& layer, Index width, bool has_bias) {
    places.push_back({prefix_ + name + ".weight", layer + "/gain", 0, {0, width}});
    if (has_bias) places.push_back({prefix_ + name + ".bias", layer + "/bias", 0, {0, width}});
  }
  void dense(const std::string& name, const std::string& layer, Index inputs, Range outputs,
             bool has_bias) {
    places.push_back(
        {prefix_ + name + ".weight", layer + "/weight", inputs, outputs, is_transposed_});
    if (has_bias) places.push_back({prefix_ + name + ".bias", layer + "/bias", 0, outputs});
  }

  std::vector<TensorPlace> places;

 private:
  std::string prefix_;
  bool is_transposed_;
};

void list_gpt2(const Architecture& own, PlaceList& list) {
  const Index width = own.width;
  list.table("wte", "embedding_1", own.vocabulary, width);
  list.table("wpe", "positions_1", own.context, width);
  for (Index i = 0; i < own.layers; ++i) {
    const std::string block = fmt::format("h.{}.", i);
    const std::string first = fmt::format("residual_{}/", 2 * i + 1);
    const std::string second = fmt::format("residual_{}/", 2 * i + 2);
    list.norm(block + "ln_1", first + "layernorm_1", width, true);
    list.dense(block + "attn.c_attn", first + "attention_1/qkv", width, {0, 3 * width}, true);
    list.dense(block + "attn.c_proj", first + "attention_1/output", width, {0, width}, true);
    list.norm(block + "ln_2", second + "layernorm_1", width, true);
    list.dense(block + "mlp.c_fc", second + "dense_1", width, {0, own.mlp_width}, true);
    list.dense(block + "mlp.c_proj", second + "dense_2", own.mlp_width, {0, width}, true);
  }
  list.norm("ln_f", "layernorm_1", width, true);
}

void list_llama(const Architecture& own, PlaceList& list) {
  const AttentionArguments& heads = own.attention;
  const Index width = own.width;
  const Index inner = own.mlp_width;
  const Index keys = heads.heads * heads.head_size;  // Where they start.
  const Index values = keys + heads.kv_heads * heads.head_size;
  list.table("embed_tokens", "embedding_1", own.vocabulary, width);
  for (Index i = 0; i < own.layers; ++i) {
    const std::string block = fmt::format("layers.{}.", i);
    const std::string first = fmt::format("residual_{}/", 2 * i + 1);
    const std::string second = fmt::format("residual_{}/", 2 * i + 2);
    const std::string qkv = first + "attention_1/qkv";
    const std::string gate_up = second + "swiglu_1/gate_up";
    list.norm(block + "input_layernorm", first + "rmsnorm_1", width, false);
    list.dense(block + "self_attn.q_proj", qkv, width, {0, keys}, heads.qkv_bias);
    list.dense(block + "self_attn.k_proj", qkv, width, {keys, values}, heads.qkv_bias);
    list.dense(block + "self_attn.v_proj", qkv, width, {values, 2 * values - keys}, heads.qkv_bias);
    list.dense(block + "self_attn.o_proj", first + "attention_1/output", keys, {0, width},
               heads.bias);
    list.norm(block + "post_attention_layernorm", second + "rmsnorm_1", width, false);
    list.dense(block + "mlp.gate_proj", gate_up, width, {0, inner}, own.mlp_bias);
    list.dense(block + "mlp.up_proj", gate_up, width, {inner, 2 * inner}, own.mlp_bias);
    list.dense(block + "mlp.down_proj", second + "swiglu_1/down", inner, {0, width}, own.mlp_bias);
  }
  list.norm("norm", "rmsnorm_1", width, false);
}

}  // namespace

Shape TensorPlace::shape() const {
  if (rows == 0) return {columns.size()};
  return is_transposed ? Shape{columns.size(), rows} : Shape{rows, columns.size()};
}

Architecture Architecture::of(const Model& model, Index context) {
  const std::vector<LayerSpec> layers = parse_model(model.canonical_spec());
  Architecture own = guess(model, layers, context);
  check_same_model(model, layers, own);
  return own;
}

std::string Architecture::canonical_spec() const {
  const bool is_gpt2 = family == Family::kGpt2;
  const std::string norm = fmt::format("{}(eps={})", is_gpt2 ? "layernorm" : "rmsnorm", epsilon);
  const std::string mlp = is_gpt2
                              ? fmt::format("dense({}) {} dense({})", mlp_width, activation, width)
                              : fmt::format("swiglu({}, bias={})", mlp_width, mlp_bias);
  return fmt::format(
      "embedding({0}) {1}repeat({2}){{residual{{{3} {4}}} residual{{{3} {5}}}}} {3} "
      "dense(outputs, bias=false{6})",
      width, is_gpt2 ? fmt::format("positions(max={}) ", context) : "", layers, norm,
      attention_spec(attention), mlp, is_tied ? ", tied=true" : "");
}

std::vector<TensorPlace> Architecture::tensors(const std::string& prefix) const {
  PlaceList list(prefix, family != Family::kGpt2);
  (family == Family::kGpt2 ? list_gpt2 : list_llama)(*this, list);
  if (!is_tied) list.places.push_back({kHeadName, "dense_1/weight", width, {0, vocabulary}, true});
  return list.places;
}

}  // namespace lockstep::huggingface
