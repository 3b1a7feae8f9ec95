#pragma once

#include <array>

#include "ops/base/text.h"
#include "ops/tensor.h"

namespace lockstep {

// tf32 is fp32 whose products may take a GPU's tensor cores.
enum class Precision { kFp32, kTf32, kBf16, kFp16 };

inline constexpr std::array<Named<Precision>, 4> kPrecisions{{{"fp32", Precision::kFp32},
                                                              {"tf32", Precision::kTf32},
                                                              {"bf16", Precision::kBf16},
                                                              {"fp16", Precision::kFp16}}};

// The type of activations, of their gradients, and of the weights that products read.
constexpr DType working_type(Precision precision) {
  return precision == Precision::kBf16   ? DType::kBf16
         : precision == Precision::kFp16 ? DType::kFp16
                                         : DType::kFp32;
}

}  // namespace lockstep
