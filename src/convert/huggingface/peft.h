#pragma once

#include "io/checkpoint.h"
#include "src/convert/huggingface/architecture.h"

// LoRA adapters, as PEFT saves them.
namespace lockstep::huggingface {

constexpr const char* kAdapterConfigName = "adapter_config.json";
constexpr const char* kAdapterWeightsName = "adapter_model.safetensors";

void merge_peft(const io::Path& folder, const Architecture& own, io::Checkpoint& checkpoint);

// `base` is the name by which PEFT finds the model, and may be empty.
void export_peft(const io::Checkpoint& checkpoint, std::string_view type, const std::string& base,
                 const io::Path& folder);

}  // namespace lockstep::huggingface
