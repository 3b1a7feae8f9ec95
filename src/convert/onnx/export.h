#pragma once

#include "io/checkpoint.h"

namespace lockstep {

// The version of the format, and the name of the producer.
constexpr std::string_view kOnnxStart = "\x08\x08\x12\x08lockstep";

// Writes a graph that takes samples as `predict` does, and gives what it gives.
void export_onnx(const io::Checkpoint& checkpoint, const io::Path& out);

}  // namespace lockstep
