#pragma once

#include <array>

#include "ops/base/types.h"

namespace lockstep::huggingface {

// What sets a published architecture apart from a Llama. Numbers are the defaults of its config.
struct Family {
  enum class Bias { kAsSet, kNever, kOnQkv };
  // Which layers have a sliding window, unless layer_types lists them.
  enum class Windows { kNone, kAll, kLaterLayers, kWithoutRope, kFiveOfSix };

  const char* name;  // Its model_type.
  const char* model_class;
  Index context = 0;
  bool is_tied = false;
  Bias attention_bias = Bias::kAsSet;
  bool may_have_mlp_bias = false;
  Windows windows = Windows::kNone;
  double rope_theta = 10000;
  Index head_size = 0;       // 0: the width over the heads.
  bool norms_heads = false;  // Each head's queries and keys.
  bool skips_rope = false;   // In every fourth layer.
  // A norm after each branch too, gains stored as offsets from 1, GeGLU and a scaled embedding.
  bool is_gemma = false;
  // Learnt positions, layer norms, a plain MLP, and other names for keys and tensors.
  bool is_gpt2 = false;
};

inline constexpr std::array kFamilies{Family{.name = "gpt2",
                                             .model_class = "GPT2LMHeadModel",
                                             .context = 1024,
                                             .is_tied = true,
                                             .is_gpt2 = true},
                                      Family{.name = "llama",
                                             .model_class = "LlamaForCausalLM",
                                             .context = 2048,
                                             .may_have_mlp_bias = true},
                                      Family{.name = "mistral",
                                             .model_class = "MistralForCausalLM",
                                             .context = 131072,
                                             .attention_bias = Family::Bias::kNever,
                                             .windows = Family::Windows::kAll},
                                      Family{.name = "qwen2",
                                             .model_class = "Qwen2ForCausalLM",
                                             .context = 32768,
                                             .attention_bias = Family::Bias::kOnQkv,
                                             .windows = Family::Windows::kLaterLayers},
                                      Family{.name = "qwen3",
                                             .model_class = "Qwen3ForCausalLM",
                                             .context = 32768,
                                             .windows = Family::Windows::kLaterLayers,
                                             .head_size = 128,
                                             .norms_heads = true},
                                      Family{.name = "smollm3",
                                             .model_class = "SmolLM3ForCausalLM",
                                             .context = 32768,
                                             .is_tied = true,
                                             .may_have_mlp_bias = true,
                                             .windows = Family::Windows::kWithoutRope,
                                             .rope_theta = 2e6,
                                             .skips_rope = true},
                                      Family{.name = "gemma3_text",
                                             .model_class = "Gemma3ForCausalLM",
                                             .context = 131072,
                                             .is_tied = true,
                                             .windows = Family::Windows::kFiveOfSix,
                                             .rope_theta = 1e6,
                                             .head_size = 256,
                                             .norms_heads = true,
                                             .is_gemma = true}};

}  // namespace lockstep::huggingface
