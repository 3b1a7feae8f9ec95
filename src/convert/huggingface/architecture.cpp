#include "src/convert/huggingface/architecture.h"

#include <cmath>

namespace lockstep::huggingface {
namespace {

std::string attention_spec(const AttentionArguments& own) {
  return fmt::format("attention({}, causal={}, bias={}, kv_heads={}, head_size={}{}{})", own.heads,
                     own.causal, own.bias, own.kv_heads, own.head_size,
                     own.qkv_bias && !own.bias ? ", qkv_bias=true" : "", own.later_arguments());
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
                                  own.later_arguments()));
    } else if (layer.kind == "layernorm" || layer.kind == "rmsnorm") {
      steps.push_back(
          fmt::format("{}(eps={})", layer.kind, arguments.number("eps", cli::kPositive, 1e-5)));
    } else if (layer.kind == "rescale") {
      const double scale = arguments.number("scale", {.low = -1e30});
      steps.push_back(
          fmt::format("rescale({:.6g}, {})", scale, arguments.number("offset", {.low = -1e30}, 0)));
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

const Family& nearest_family(const Model& model, const std::vector<AttentionArguments>& blocks) {
  const auto count = [&](const auto& has) {
    return static_cast<size_t>(std::ranges::count_if(blocks, has));
  };
  const size_t windows = count([](const AttentionArguments& own) { return own.window > 0; });
  const size_t ropes = count([](const AttentionArguments& own) { return own.rope.theta > 0; });
  const std::string_view name = model.has("geglu")           ? "gemma3_text"
                                : !model.has("swiglu")       ? "gpt2"
                                : blocks.front().qk_norm > 0 ? "qwen3"
                                : ropes < blocks.size() || windows % blocks.size() > 0 ? "smollm3"
                                : windows > 0                                          ? "mistral"
                                                                                       : "llama";
  if (ropes == 0 && name != "gpt2") refuse("its attention lacks rope=THETA.");
  return *std::ranges::find(kFamilies, name, &Family::name);
}

std::string gated_mlp(const Family& family) { return family.is_gemma ? "geglu" : "swiglu"; }

class PlaceList {
 public:
  PlaceList(std::string prefix, const Family& family)
      : prefix_(std::move(prefix)),
        is_transposed_(!family.is_gpt2),
        gain_offset_(family.is_gemma ? 1 : 0) {}

  void table(const std::string& name, const std::string& layer, Index rows, Index width) {
    places.push_back({prefix_ + name + ".weight", layer + "/weight", rows, {0, width}});
  }
  void norm(const std::string& name, const std::string& layer, Index width, bool has_bias) {
    places.push_back(
        {prefix_ + name + ".weight", layer + "/gain", 0, {0, width}, false, gain_offset_});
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
  float gain_offset_;
};

void list_gpt2(const Architecture& own, PlaceList& list) {
  const Index width = own.width;
  list.table("wte", "embedding_1", own.vocabulary, width);
  list.table("wpe", "positions_1", own.context, width);
  for (Index i = 0; i < std::ssize(own.blocks); ++i) {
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
  const AttentionArguments& heads = own.blocks.front();
  const Index width = own.width;
  const Index inner = own.mlp_width;
  const Index keys = heads.heads * heads.head_size;  // Where they start.
  const Index values = keys + heads.kv_heads * heads.head_size;
  list.table("embed_tokens", "embedding_1", own.vocabulary, width);
  for (Index i = 0; i < std::ssize(own.blocks); ++i) {
    const std::string block = fmt::format("layers.{}.", i);
    const std::string first = fmt::format("residual_{}/", 2 * i + 1);
    const std::string second = fmt::format("residual_{}/", 2 * i + 2);
    const std::string qkv = first + "attention_1/qkv";
    const std::string mlp = second + gated_mlp(own.family) + "_1/";
    const std::string gate_up = mlp + "gate_up";
    list.norm(block + "input_layernorm", first + "rmsnorm_1", width, false);
    list.dense(block + "self_attn.q_proj", qkv, width, {0, keys}, heads.qkv_bias);
    list.dense(block + "self_attn.k_proj", qkv, width, {keys, values}, heads.qkv_bias);
    list.dense(block + "self_attn.v_proj", qkv, width, {values, 2 * values - keys}, heads.qkv_bias);
    list.dense(block + "self_attn.o_proj", first + "attention_1/output", keys, {0, width},
               heads.bias);
    if (own.family.norms_heads) {
      list.norm(block + "self_attn.q_norm", first + "attention_1/q_norm", heads.head_size, false);
      list.norm(block + "self_attn.k_norm", first + "attention_1/k_norm", heads.head_size, false);
    }
    list.norm(block + "post_attention_layernorm",
              own.family.is_gemma ? first + "rmsnorm_2" : second + "rmsnorm_1", width, false);
    if (own.family.is_gemma) {
      list.norm(block + "pre_feedforward_layernorm", second + "rmsnorm_1", width, false);
      list.norm(block + "post_feedforward_layernorm", second + "rmsnorm_2", width, false);
    }
    list.dense(block + "mlp.gate_proj", gate_up, width, {0, inner}, own.mlp_bias);
    list.dense(block + "mlp.up_proj", gate_up, width, {inner, 2 * inner}, own.mlp_bias);
    list.dense(block + "mlp.down_proj", mlp + "down", inner, {0, width}, own.mlp_bias);
  }
  list.norm("norm", "rmsnorm_1", width, false);
}

}  // namespace

Shape TensorPlace::shape() const {
  if (rows == 0) return {columns.size()};
  return is_transposed ? Shape{columns.size(), rows} : Shape{rows, columns.size()};
}

Architecture Architecture::guess(const Model& model, Index context) {
  const std::vector<LayerSpec> layers = parse_model(model.canonical_spec());
  const LayerSpec* norm = first_of(layers, {"layernorm", "rmsnorm"});
  constexpr const char* kNoStack = "it is no stack of blocks of attention and an MLP.";
  if (layers.front().kind != "embedding" || !model.has("attention") || norm == nullptr)
    refuse("{}", kNoStack);
  const Shape& table = model.parameters().all().front()->shape;
  std::vector<AttentionArguments> blocks;
  for (const Node& node : model.nodes()) {
    if (node.word() != "attention") continue;
    const LayerSpec spec = parse_model(node.canonical_spec).front();
    LayerArguments arguments(spec, 0);
    blocks.push_back(AttentionArguments::from(arguments, table[1]));
  }
  const Family& family = nearest_family(model, blocks);
  const std::string down =
      family.is_gpt2 ? "residual_2/dense_2/" : "residual_2/" + gated_mlp(family) + "_1/down/";
  const Parameter* weight = parameter_named(model, down + "weight");
  if (weight == nullptr) refuse("{}", kNoStack);
  Architecture own{.family = family,
                   .vocabulary = table[0],
                   .context = context,
                   .width = table[1],
                   .mlp_width = weight->shape.front(),
                   .blocks = blocks,
                   .epsilon = LayerArguments(*norm, 0).number("eps", cli::kPositive, 1e-5),
                   .mlp_bias = parameter_named(model, down + "bias") != nullptr,
                   .is_tied = parameter_named(model, "dense_1/weight") == nullptr};
  if (own.width % blocks.front().heads != 0 && family.name != std::string_view("qwen3"))
    refuse("transformers needs a width that the {} heads divide.", blocks.front().heads);
  const LayerSpec* activation = first_of(layers, {"gelu", "relu"});
  std::vector<std::string> steps;
  unfold({activation != nullptr ? *activation : LayerSpec{"gelu"}}, own.width, steps);
  own.activation = steps.front();
  if (const Parameter* positions = parameter_named(model, "positions_1/weight"))
    own.context = positions->shape.front();
  return own;
}

// A bias that only the other has is no difference, since it can be zero.
void Architecture::check_describes(const Model& model) const {
  std::vector<std::string> ours;
  std::vector<std::string> theirs;
  unfold(parse_model(model.canonical_spec()), width, ours);
  unfold(parse_model(canonical_spec()), width, theirs);
  const auto [our, their] = std::ranges::mismatch(ours, theirs);
  if (our != ours.end() || their != theirs.end())
    refuse("it has {} where {} has {}.", our == ours.end() ? "its end" : *our, family.name,
           their == theirs.end() ? "its end" : *their);
  const Model other(canonical_spec(), {1}, vocabulary, std::vector<Index>(vocabulary));
  for (const Parameter* parameter : model.parameters().all()) {
    if (is_adapter(parameter->name)) continue;
    const Parameter* same = parameter_named(other, parameter->name);
    if (same == nullptr)
      refuse("{} has no place for {}. Train with bias=false there.", family.name, parameter->name);
    if (same->shape != parameter->shape)
      refuse("{} has the shape {}, where {} needs {}.", parameter->name,
             format_shape(parameter->shape), family.name, format_shape(same->shape));
  }
  for (const Parameter* parameter : other.parameters().all()) {
    if (!parameter->name.ends_with("/bias") && parameter_named(model, parameter->name) == nullptr)
      refuse("it lacks {}, which {} has.", parameter->name, family.name);
  }
}

std::string Architecture::canonical_spec() const {
  const std::string norm =
      fmt::format("{}(eps={})", family.is_gpt2 ? "layernorm" : "rmsnorm", epsilon);
  const std::string after = family.is_gemma ? " " + norm : "";
  const std::string mlp =
      family.is_gpt2 ? fmt::format("dense({}) {} dense({})", mlp_width, activation, width)
                     : fmt::format("{}({}, bias={})", gated_mlp(family), mlp_width, mlp_bias);
  std::string text = fmt::format("embedding({}) ", width);
  if (family.is_gpt2) text += fmt::format("positions(max={}) ", context);
  if (family.is_gemma) text += fmt::format("rescale({}) ", std::sqrt(static_cast<double>(width)));
  for (auto first = blocks.begin(), last = first; first != blocks.end(); first = last) {
    const std::string attention = attention_spec(*first);
    last = std::find_if(first, blocks.end(), [&](const AttentionArguments& next) {
      return attention_spec(next) != attention;
    });
    text += fmt::format("repeat({0}){{residual{{{1} {2}{4}}} residual{{{1} {3}{4}}}}} ",
                        last - first, norm, attention, mlp, after);
  }
  return fmt::format("{}{} dense(outputs, bias=false{})", text, norm, is_tied ? ", tied=true" : "");
}

std::vector<TensorPlace> Architecture::tensors(const std::string& prefix) const {
  PlaceList list(prefix, family);
  (family.is_gpt2 ? list_gpt2 : list_llama)(*this, list);
  if (!is_tied) list.places.push_back({kHeadName, "dense_1/weight", width, {0, vocabulary}, true});
  return list.places;
}

}  // namespace lockstep::huggingface
