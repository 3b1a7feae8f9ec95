#pragma once

#include "src/infer/scoring.h"

namespace lockstep {

// Calibrates on so many of the samples, and writes an int8 checkpoint.
void quantize(const Scoring& scoring, Index samples, bool by_entropy, const io::Path& out);

}  // namespace lockstep
