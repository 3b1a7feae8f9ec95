#include "ops/tensor.h"

#include "ops/base/error.h"

namespace lockstep {

void fail_tensor_check(const char* requirement) {
  fail("an op needs a tensor with {}. This is a fault in Lockstep; please report it.", requirement);
}

void narrow_values(ConstFloats values, DType type, std::span<std::uint16_t> halves) {
  for (size_t i = 0; i < values.size(); ++i)
    halves[i] = type == DType::kBf16 ? to_bf16(values[i]) : to_fp16(values[i]);
}

void widen_values(std::span<const std::uint16_t> halves, DType type, Floats values) {
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = type == DType::kBf16 ? from_bf16(halves[i]) : from_fp16(halves[i]);
}

}  // namespace lockstep
