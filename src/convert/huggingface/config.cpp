#include "src/convert/huggingface/config.h"

#include <cmath>

#include "io/json.h"

namespace lockstep::huggingface {
namespace {

using Config = nlohmann::json;

constexpr Index kMostBlocks = 256;
constexpr std::array<Named<std::string_view>, 5> kActivations{
    {{"gelu_new", "gelu(approx=true)"},
     {"gelu_pytorch_tanh", "gelu(approx=true)"},
     {"gelu_fast", "gelu(approx=true)"},
     {"gelu", "gelu"},
     {"relu", "relu"}}};

[[noreturn]] void refuse_setting(std::string_view name, const Config& value,
                                 std::string_view wanted) {
  refuse("{} is {}, and Lockstep takes only {}.", name,
         value.is_null() ? "missing" : printable(value.dump()), wanted);
}

// With a fallback of 0 the setting is needed.
Index size_in(const Config& config, const char* name, Index fallback = 0) {
  constexpr Index kLargest = Index{1} << 24;
  const Config& value = io::member(config, name);
  if (value.is_null() && fallback > 0) return fallback;
  if (!value.is_number_integer() || value <= 0 || value.get<std::uint64_t>() > kLargest)
    refuse_setting(name, value, "a whole number from 1 to " + with_commas(kLargest));
  return value.get<Index>();
}

double positive_in(const Config& config, const char* name, double fallback = 0) {
  const Config& value = io::member(config, name);
  if (value.is_null() && fallback > 0) return fallback;
  if (!value.is_number() || value <= 0) refuse_setting(name, value, "a positive number");
  return value.get<double>();
}

bool switch_in(const Config& config, const char* name, bool fallback) {
  const Config& value = io::member(config, name);
  if (!value.is_null() && !value.is_boolean()) refuse_setting(name, value, "true or false");
  return value.is_null() ? fallback : value.get<bool>();
}

template <class Table>
auto choice_in(const Table& table, const char* name, const Config& value) {
  for (const auto& entry : table) {
    if (value == entry.name) return entry.value;
  }
  refuse_setting(name, value, join(names_in(table), ", "));
}

Index blocks_in(const Config& config, const char* name) {
  const Index count = size_in(config, name);
  if (count > kMostBlocks) refuse("it has more than the limit of {} layers.", kMostBlocks);
  return count;
}

// Gemma 3 has other rotary positions in the layers that `slide`.
Rope rope_in(const Config& config, const Architecture& model, bool slides) {
  const bool is_local = model.family.is_gemma && slides;
  const bool is_old = !is_local && !io::member(config, "rope_scaling").is_null();
  const char* name = is_old ? "rope_scaling" : "rope_parameters";
  const Config& all = io::member(config, name);
  const Config& own = model.family.is_gemma && !is_old
                          ? io::member(all, slides ? "sliding_attention" : "full_attention")
                          : all;
  for (const Config* place : {&config, &own}) require(*place, "partial_rotary_factor", 1);
  Rope rope{positive_in(own, "rope_theta",
                        is_local ? positive_in(config, "rope_local_base_freq", 10000)
                                 : positive_in(config, "rope_theta", model.family.rope_theta))};
  const Config& type = io::member(own, own.contains("rope_type") ? "rope_type" : "type");
  if (type.is_null() || type == "default") return rope;
  if (type == "linear") return {rope.theta, positive_in(own, "factor")};
  if (type != "llama3")
    refuse_setting(fmt::format("the type of {}", name), type, "default, linear or llama3");
  constexpr const char* kOriginal = "original_max_position_embeddings";
  return {rope.theta, positive_in(own, "factor"), positive_in(own, "low_freq_factor"),
          positive_in(own, "high_freq_factor"),
          size_in(config, kOriginal, size_in(own, kOriginal, model.context))};
}

// Null if the config has no such list.
const Config& of_block(const Config& config, const char* name, Index block) {
  const Config& list = io::member(config, name);
  if (list.is_null()) return list;
  if (!list.is_array() || std::ssize(list) <= block)
    refuse_setting(name, list, "a list with an entry for each layer");
  return list[block];
}

bool has_rope(const Config& config, const Family& family, Index block) {
  if (!family.skips_rope) return true;
  const Config& listed =
      of_block(config, "no_rope_layers", block);  // Despite its name, 1 is for rope.
  return listed.is_null() ? (block + 1) % size_in(config, "no_rope_layer_interval", 4) != 0
                          : listed.get<int>() != 0;
}

// 0 if the block sees all earlier positions.
Index window_in(const Config& config, const Family& family, Index block) {
  using enum Family::Windows;
  const Config& type = of_block(config, "layer_types", block);
  const bool is_listed = type == "sliding_attention";
  if (!type.is_null() && type != "full_attention" && (!is_listed || family.windows == kNone))
    refuse_setting("one of layer_types", type, "full_attention");
  if (family.windows == kNone) require(config, "use_sliding_window", false);
  const bool is_on =
      (family.windows == kAll || family.windows == kFiveOfSix ||
       switch_in(config, "use_sliding_window", false)) &&
      !config.value("sliding_window", family.windows == kWithoutRope ? Config() : Config(1))
           .is_null();
  if (is_listed && !is_on)
    refuse("layer_types has sliding_attention, and there is no sliding_window in use.");
  if (!is_on) return 0;
  const bool slides = !type.is_null() ? is_listed
                      : family.windows == kLaterLayers
                          ? block >= config.value("max_window_layers", Index{28})
                      : family.windows == kWithoutRope ? !has_rope(config, family, block)
                      : family.windows == kFiveOfSix
                          ? (block + 1) % size_in(config, "sliding_window_pattern", 6) != 0
                          : true;
  return slides ? size_in(config, "sliding_window", 4096) : 0;
}

void read_gpt2(const Config& config, Architecture& own) {
  const auto either = [&](const char* name, const char* alias) {
    return config.contains(alias) ? alias : name;
  };
  require(config, "scale_attn_weights", true);
  require(config, "scale_attn_by_inverse_layer_idx", false);
  require(config, "add_cross_attention", false);
  own.context =
      size_in(config, either("n_positions", "max_position_embeddings"), own.family.context);
  own.width = size_in(config, either("n_embd", "hidden_size"));
  own.mlp_width = size_in(config, "n_inner", 4 * own.width);
  own.epsilon = positive_in(config, "layer_norm_epsilon", 1e-5);
  own.activation = choice_in(kActivations, "activation_function",
                             config.value("activation_function", Config("gelu_new")));
  const Index heads = size_in(config, either("n_head", "num_attention_heads"));
  if (own.width % heads != 0) refuse("n_head, {}, does not divide n_embd.", heads);
  own.blocks.assign(blocks_in(config, either("n_layer", "num_hidden_layers")),
                    {heads, true, true, heads, own.width / heads, true});
}

void read_llama(const Config& config, Architecture& own) {
  const Family& family = own.family;
  if (family.is_gemma) {
    require(config, "hidden_activation", "gelu_pytorch_tanh");
    require(config, "use_bidirectional_attention", false);
    for (const char* name : {"attn_logit_softcapping", "final_logit_softcapping"})
      require(config, name, nullptr);
  } else if (io::member(config, "hidden_act") != "swish") {
    require(config, "hidden_act", "silu");
  }
  own.context = size_in(config, "max_position_embeddings", family.context);
  own.width = size_in(config, "hidden_size");
  own.mlp_width = size_in(config, "intermediate_size");
  own.epsilon = positive_in(config, "rms_norm_eps", 1e-6);
  own.mlp_bias = family.may_have_mlp_bias && switch_in(config, "mlp_bias", false);
  const Index heads = size_in(config, "num_attention_heads");
  const bool bias =
      family.attention_bias == Family::Bias::kAsSet && switch_in(config, "attention_bias", false);
  AttentionArguments attention{
      .heads = heads,
      .bias = bias,
      .kv_heads = size_in(config, "num_key_value_heads", heads),
      .head_size =
          size_in(config, "head_dim", family.head_size > 0 ? family.head_size : own.width / heads),
      .qkv_bias = bias || family.attention_bias == Family::Bias::kOnQkv,
      .qk_norm = family.norms_heads ? own.epsilon : 0};
  if (heads % attention.kv_heads != 0)
    refuse("num_key_value_heads does not divide num_attention_heads.");
  if (family.is_gemma) attention.query_scalar = positive_in(config, "query_pre_attn_scalar", 256);
  if (attention.query_scalar == static_cast<double>(attention.head_size))
    attention.query_scalar = 0;
  for (Index block = 0; block < blocks_in(config, "num_hidden_layers"); ++block) {
    attention.window = window_in(config, family, block);
    attention.rope =
        has_rope(config, family, block) ? rope_in(config, own, attention.window > 0) : Rope();
    own.blocks.push_back(attention);
  }
}

// Where blocks differ in a way that the family cannot say, Architecture::check_describes finds it.
void describe_blocks(const Architecture& own, Config& config) {
  const Family& family = own.family;
  config["sliding_window"] = nullptr;
  for (const AttentionArguments& block : own.blocks) {
    if (family.windows > Family::Windows::kAll)
      config["layer_types"].push_back(block.window > 0 ? "sliding_attention" : "full_attention");
    if (family.skips_rope) config["no_rope_layers"].push_back(block.rope.theta > 0 ? 1 : 0);
    if (block.window > 0) config["sliding_window"] = block.window;
    const Rope& rope = block.rope;
    const bool is_local = family.is_gemma && block.window > 0;
    if (rope.theta > 0) config[is_local ? "rope_local_base_freq" : "rope_theta"] = rope.theta;
    if (rope.factor == 0 || is_local) continue;
    config["rope_scaling"] = {{"rope_type", rope.context > 0 ? "llama3" : "linear"},
                              {"factor", rope.factor}};
    if (rope.context > 0)
      config["rope_scaling"].update({{"low_freq_factor", rope.low},
                                     {"high_freq_factor", rope.high},
                                     {"original_max_position_embeddings", rope.context}});
  }
  if (family.windows == Family::Windows::kLaterLayers ||
      family.windows == Family::Windows::kWithoutRope)
    config["use_sliding_window"] = !config["sliding_window"].is_null();
  if (family.windows == Family::Windows::kNone ||
      (family.is_gemma && config["sliding_window"].is_null()))
    config.erase("sliding_window");
}

}  // namespace

void require(const Config& config, const char* name, const Config& only) {
  const Config& value = io::member(config, name);
  if (!value.is_null() && value != only) refuse_setting(name, value, only.dump());
}

Architecture architecture_in(const Config& config) {
  const Config& type = io::member(config, "model_type");
  const auto* family =
      std::ranges::find_if(kFamilies, [&](const Family& one) { return type == one.name; });
  if (family == kFamilies.end())
    refuse_setting("model_type", type, join(names_in(kFamilies), ", "));
  Architecture own{*family};
  if (!io::member(config, "quantization_config").is_null())
    refuse("it has a quantization_config, and Lockstep takes only a model of floats.");
  require(config, "pruned_heads", Config::object());
  require(config, "is_causal", true);
  own.vocabulary = size_in(config, "vocab_size");
  own.is_tied = switch_in(config, "tie_word_embeddings", family->is_tied);
  (family->is_gpt2 ? read_gpt2 : read_llama)(config, own);
  return own;
}

Config config_of(const Architecture& own) {
  const Family& family = own.family;
  const AttentionArguments& heads = own.blocks.front();
  Config config{{"architectures", Config::array({family.model_class})},
                {"model_type", family.name},
                {"vocab_size", own.vocabulary},
                {"tie_word_embeddings", own.is_tied}};
  if (family.is_gpt2) {
    config.update({{"n_positions", own.context},
                   {"n_ctx", own.context},
                   {"n_embd", own.width},
                   {"n_layer", own.blocks.size()},
                   {"n_head", heads.heads},
                   {"n_inner", own.mlp_width},
                   {"layer_norm_epsilon", own.epsilon},
                   {"activation_function", name_in(kActivations, own.activation)},
                   {"attn_pdrop", 0.0},
                   {"embd_pdrop", 0.0},
                   {"resid_pdrop", 0.0}});
    return config;
  }
  config.update({{"max_position_embeddings", own.context},
                 {"hidden_size", own.width},
                 {"num_hidden_layers", own.blocks.size()},
                 {"intermediate_size", own.mlp_width},
                 {"num_attention_heads", heads.heads},
                 {"num_key_value_heads", heads.kv_heads},
                 {"head_dim", heads.head_size},
                 {"rms_norm_eps", own.epsilon},
                 {"pad_token_id", nullptr}});
  if (family.attention_bias == Family::Bias::kAsSet) config["attention_bias"] = heads.qkv_bias;
  if (family.may_have_mlp_bias) config["mlp_bias"] = own.mlp_bias;
  if (family.is_gemma)
    config["query_pre_attn_scalar"] =
        heads.query_scalar > 0 ? std::llround(heads.query_scalar) : heads.head_size;
  if (!family.is_gemma) config["hidden_act"] = "silu";
  describe_blocks(own, config);
  return config;
}

}  // namespace lockstep::huggingface
