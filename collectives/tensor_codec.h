#pragma once

#include "ops/codec_ops.h"

// Which tensors take the codec that was asked for, and which take a finer one. The trainer and the
// Python package both follow this rule.
namespace lockstep {

enum class Compression {
  kFull,
  // An embedding's rows get gradients of very different sizes, and the noise of a block would
  // drown the small ones.
  kMin4Bit,
  // Vectors and small matrices would save few bytes, and are the most sensitive to noise.
  kNone,
};

constexpr Compression compression_for(Index axes, Index values, bool is_embedding) {
  if (axes < 2 || values < 8 * kBlock) return Compression::kNone;
  return is_embedding ? Compression::kMin4Bit : Compression::kFull;
}

constexpr Codec codec_for(Compression compression, Codec asked) {
  if (compression == Compression::kNone) return Codec::kFp32;
  const bool is_coarse = asked == Codec::kTwoBit || asked == Codec::kOneBit;
  return compression == Compression::kMin4Bit && is_coarse ? Codec::kFourBit : asked;
}

}  // namespace lockstep
