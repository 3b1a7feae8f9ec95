#pragma once

#include <bit>
#include <cstdint>

#include "ops/base/types.h"

// Conversions to and from the 16-bit formats, rounding to nearest and ties to even.
namespace lockstep {

constexpr std::uint32_t kMagnitudeMask = 0x7fffffff;
constexpr std::uint32_t kInfinityBits = 0x7f800000;

LOCKSTEP_PORTABLE std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
LOCKSTEP_PORTABLE float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

LOCKSTEP_PORTABLE std::uint16_t to_fp16(float value) {
  const std::uint32_t sign = (bits_of(value) >> 16) & 0x8000;
  const std::uint32_t magnitude = bits_of(value) & kMagnitudeMask;
  if (magnitude > kInfinityBits) return sign | 0x7e00;
  if (magnitude >= bits_of(65520.0F)) return sign | 0x7c00;
  // Floats near 0.5 lie 2^-24 apart, as subnormal halves do, so the addition does the rounding.
  if (magnitude < bits_of(0x1p-14F)) return sign | (bits_of(float_of(magnitude) + 0.5F) & 0x7ff);
  const std::uint32_t rebiased = magnitude - (112U << 23);
  return sign | ((rebiased + 0xfff + ((rebiased >> 13) & 1)) >> 13);
}

LOCKSTEP_PORTABLE float from_fp16(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t magnitude = half & 0x7fffU;
  if (magnitude < 0x400) return float_of(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
  return float_of(sign | ((magnitude << 13) + ((magnitude >= 0x7c00 ? 224U : 112U) << 23)));
}

LOCKSTEP_PORTABLE std::uint16_t to_bf16(float value) {
  const std::uint32_t bits = bits_of(value);
  if ((bits & kMagnitudeMask) > kInfinityBits) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

LOCKSTEP_PORTABLE float from_bf16(std::uint16_t half) {
  return float_of(static_cast<std::uint32_t>(half) << 16);
}

}  // namespace lockstep
