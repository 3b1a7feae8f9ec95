#pragma once

#include <nlohmann/json.hpp>

#include "io/file.h"
#include "src/job/job.h"

namespace lockstep::huggingface {

// Whether a config.json is that of timm, or of a ResNet of transformers.
bool describes_image_model(const nlohmann::json& config);

void import_resnet(const Job& job, const io::Path& folder, const nlohmann::json& config,
                   const io::Path& out);

}  // namespace lockstep::huggingface
