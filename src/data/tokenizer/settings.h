#pragma once

#include "io/json.h"
#include "src/data/tokenizer/tokenizer.h"

namespace lockstep {

// tokenizer_config.json, with what the other files beside it add, as transformers joins them.
nlohmann::json tokenizer_settings(const TextFiles& files);

// The text of eos_token or the like. Empty if it is not set.
std::string special_token(const nlohmann::json& settings, const char* name);

}  // namespace lockstep
