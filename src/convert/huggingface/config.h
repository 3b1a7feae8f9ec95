#pragma once

#include <nlohmann/json_fwd.hpp>

#include "src/convert/huggingface/architecture.h"

// config.json, as transformers 4 and 5 write it.
namespace lockstep::huggingface {

constexpr const char* kConfigName = "config.json";
constexpr const char* kGenerationConfigName = "generation_config.json";

// Refuses what is not built, by the name of its setting.
Architecture architecture_in(const nlohmann::json& config);
nlohmann::json config_of(const Architecture& own);

// Refuses a setting that is given, and has another value.
void require(const nlohmann::json& config, const char* key, const nlohmann::json& expected);

}  // namespace lockstep::huggingface
