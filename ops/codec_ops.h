#pragma once

#include <array>

#include "ops/random.h"
#include "ops/tensor.h"

namespace lockstep {

// kBareFp16 has no scale. It serves libraries that do their own arithmetic on halves.
enum class Codec { kFp32, kFp16, kBf16, kBareFp16, kOneBit, kTwoBit, kFourBit, kVote };

// Codecs work on blocks of this many values. A short last block is padded with zeros.
constexpr Index kBlock = 512;

// A block on the wire:
//   fp16  a float scale, 12 zero bytes that keep the rest aligned, 512 halves
//   bf16  512 halves
//   1bit, 2bit, 4bit  a float scale, then that many planes of 16 words, with bit i for value i
//   vote  a float that is 1, or 0 for a block of zeros, which abstains; then a plane of signs
constexpr Index kFp16Header = 16;
constexpr Index kPlaneWords = kBlock / 32;

constexpr Index block_bytes(Codec codec) {
  switch (codec) {
    case Codec::kFp32: return 4 * kBlock;
    case Codec::kFp16: return kFp16Header + 2 * kBlock;
    case Codec::kBf16:
    case Codec::kBareFp16: return 2 * kBlock;
    case Codec::kVote:
    case Codec::kOneBit: return 4 + 4 * kPlaneWords;
    case Codec::kTwoBit: return 4 + 2 * 4 * kPlaneWords;
    case Codec::kFourBit: return 4 + 4 * 4 * kPlaneWords;
  }
  return 0;
}

constexpr Index encoded_bytes(Codec codec, Index values) {
  return codec == Codec::kFp32 ? 4 * values : ceil_div(values, kBlock) * block_bytes(codec);
}

namespace ops {

// Encodes fp32 values. `first_block` is the index of the first block in the whole vector. With the
// key it picks each block's rotation, so the way a vector is cut into messages changes no bit.
struct Encode {
  Codec codec = Codec::kFp32;
  ConstTensor values;
  Bytes wire;
  Key key;
  Index first_block = 0;
};

struct Encoded {
  const std::byte* wire = nullptr;
  Key key;
};

constexpr int kMaxTerms = 8;

// sum = addend + terms[0] + terms[1] + ..., decoded and added in fp32 in that order. The addend may
// be empty. `sum` may be the same memory as the addend or as an fp32 term.
struct DecodeSum {
  Codec codec = Codec::kFp32;
  ConstTensor addend;
  std::array<Encoded, kMaxTerms> terms{};
  int term_count = 0;
  Tensor sum;
  Index first_block = 0;
};

// The powers of two that move a block's largest magnitude into [2^14, 2^15) and back.
struct Fp16Scale {
  float encode;
  float decode;
};

LOCKSTEP_PORTABLE Fp16Scale fp16_scale(std::uint32_t largest_magnitude_bits) {
  std::uint32_t exponent = largest_magnitude_bits >> 23;
  exponent = exponent < 15 ? 15 : (exponent > 254 ? 254 : exponent);
  return {float_of((268 - exponent) << 23), float_of((exponent - 14) << 23)};
}

// The random signs of values 64 * word to 64 * word + 63 in one round of a block's rotation (DRIVE,
// Vargaftik et al., arXiv 2105.08339). There are two rounds, because one is biased on sparse
// blocks. The vote codec takes the signs of round 0 for its zeros.
constexpr std::uint64_t rotation_flips(Key key, Index block, int round, int word) {
  return key.bits((block * 2 + round) * (kBlock / 64) + word);
}

// The scale that makes the decoded block's projection on the input equal the input. The transforms
// are not normalised; the two of the encoder and the two of the decoder each gain kBlock.
LOCKSTEP_PORTABLE float rotated_scale(float sum_of_squares, float sum_times_levels) {
  return sum_times_levels == 0 ? 0 : sum_of_squares / sum_times_levels * (1.0F / (kBlock * kBlock));
}

}  // namespace ops
}  // namespace lockstep
