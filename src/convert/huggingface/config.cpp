#include "src/convert/huggingface/config.h"

#include "io/json.h"

namespace lockstep::huggingface {
namespace {

using Config = nlohmann::json;

constexpr std::array<Named<Family>, 3> kFamilies{
    {{"gpt2", Family::kGpt2}, {"llama", Family::kLlama}, {"qwen2", Family::kQwen2}}};
constexpr std::array<Named<Family>, 3> kClasses{{{"GPT2LMHeadModel", Family::kGpt2},
                                                 {"LlamaForCausalLM", Family::kLlama},
                                                 {"Qwen2ForCausalLM", Family::kQwen2}}};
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

// For a setting that may be left out.
void require(const Config& config, const char* name, const Config& only) {
  const Config& value = io::member(config, name);
  if (!value.is_null() && value != only) refuse_setting(name, value, only.dump());
}

// With a fallback of 0 the setting is needed.
Index size_in(const Config& config, const char* name, Index fallback = 0) {
  constexpr Index kLargest = Index{1} << 24;
  const Config& value = io::member(config, name);
  if (value.is_null() && fallback > 0) return fallback;
  if (!value.is_number_unsigned() || value == 0 || value.get<std::uint64_t>() > kLargest)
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

Rope rope_in(const Config& config, Index context) {
  const char* name =
      io::member(config, "rope_scaling").is_null() ? "rope_parameters" : "rope_scaling";
  const Config& own = io::member(config, name);
  for (const Config* place : {&config, &own}) require(*place, "partial_rotary_factor", 1);
  Rope rope{positive_in(own, "rope_theta", positive_in(config, "rope_theta", 10000))};
  const Config& type = io::member(own, own.contains("rope_type") ? "rope_type" : "type");
  if (type.is_null() || type == "default") return rope;
  if (type != "llama3")
    refuse_setting(fmt::format("the type of {}", name), type, "default or llama3");
  return {rope.theta, positive_in(own, "factor"), positive_in(own, "low_freq_factor"),
          positive_in(own, "high_freq_factor"),
          size_in(own, "original_max_position_embeddings", context)};
}

void read_gpt2(const Config& config, Architecture& own) {
  require(config, "scale_attn_weights", true);
  require(config, "scale_attn_by_inverse_layer_idx", false);
  require(config, "add_cross_attention", false);
  own.context = size_in(config, "n_positions", 1024);
  own.width = size_in(config, "n_embd");
  own.layers = size_in(config, "n_layer");
  own.mlp_width = size_in(config, "n_inner", 4 * own.width);
  own.epsilon = positive_in(config, "layer_norm_epsilon", 1e-5);
  own.activation = choice_in(kActivations, "activation_function",
                             config.value("activation_function", Config("gelu_new")));
  const Index heads = size_in(config, "n_head");
  if (own.width % heads != 0) refuse("n_head, {}, does not divide n_embd.", heads);
  own.attention = {heads, true, true, heads, own.width / heads, true};
}

void read_llama(const Config& config, Architecture& own) {
  const bool is_qwen = own.family == Family::kQwen2;
  if (io::member(config, "hidden_act") != "swish") require(config, "hidden_act", "silu");
  require(config, "use_sliding_window", false);
  for (const Config& type : io::member(config, "layer_types")) {
    if (type != "full_attention") refuse_setting("one of layer_types", type, "full_attention");
  }
  own.context = size_in(config, "max_position_embeddings", is_qwen ? 32768 : 2048);
  own.width = size_in(config, "hidden_size");
  own.layers = size_in(config, "num_hidden_layers");
  own.mlp_width = size_in(config, "intermediate_size");
  own.epsilon = positive_in(config, "rms_norm_eps", 1e-6);
  own.mlp_bias = !is_qwen && switch_in(config, "mlp_bias", false);
  const Index heads = size_in(config, "num_attention_heads");
  const bool bias = !is_qwen && switch_in(config, "attention_bias", false);
  own.attention = {heads,
                   true,
                   bias,
                   size_in(config, "num_key_value_heads", heads),
                   size_in(config, "head_dim", own.width / heads),
                   bias || is_qwen,
                   rope_in(config, own.context)};
  if (heads % own.attention.kv_heads != 0)
    refuse("num_key_value_heads does not divide num_attention_heads.");
}

}  // namespace

Architecture architecture_in(const Config& config) {
  Architecture own{choice_in(kFamilies, "model_type", io::member(config, "model_type"))};
  if (!io::member(config, "quantization_config").is_null())
    refuse("it has a quantization_config, and Lockstep takes only a model of floats.");
  require(config, "pruned_heads", Config::object());
  own.vocabulary = size_in(config, "vocab_size");
  own.is_tied = switch_in(config, "tie_word_embeddings", own.family == Family::kGpt2);
  (own.family == Family::kGpt2 ? read_gpt2 : read_llama)(config, own);
  return own;
}

Config config_of(const Architecture& own) {
  const AttentionArguments& heads = own.attention;
  Config config{{"architectures", Config::array({name_in(kClasses, own.family)})},
                {"model_type", name_in(kFamilies, own.family)},
                {"vocab_size", own.vocabulary},
                {"tie_word_embeddings", own.is_tied}};
  if (own.family == Family::kGpt2) {
    config.update({{"n_positions", own.context},
                   {"n_ctx", own.context},
                   {"n_embd", own.width},
                   {"n_layer", own.layers},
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
                 {"num_hidden_layers", own.layers},
                 {"intermediate_size", own.mlp_width},
                 {"num_attention_heads", heads.heads},
                 {"num_key_value_heads", heads.kv_heads},
                 {"head_dim", heads.head_size},
                 {"hidden_act", "silu"},
                 {"rms_norm_eps", own.epsilon},
                 {"rope_theta", heads.rope.theta}});
  if (own.family == Family::kLlama)
    config.update({{"attention_bias", heads.bias}, {"mlp_bias", own.mlp_bias}});
  if (heads.rope.factor > 0)
    config["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", heads.rope.factor},
                              {"low_freq_factor", heads.rope.low},
                              {"high_freq_factor", heads.rope.high},
                              {"original_max_position_embeddings", heads.rope.context}};
  return config;
}

}  // namespace lockstep::huggingface
