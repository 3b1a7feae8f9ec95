// Walks the codecs over the blocks of a vector.
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/codecs.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/half_codecs-inl.h"
#include "ops/cpu/rotated_codecs-inl.h"
#include "ops/cpu/vote_codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::ops::cpu::HWY_NAMESPACE {
namespace {

using Block = std::array<float, kBlock>;

// The block at `begin`, copied into `spare` and padded with zeros if it is short.
const float* whole_block(const ConstTensor& tensor, Index begin, Block& spare) {
  const float* values = tensor.get<float>() + begin;
  if (begin + kBlock <= tensor.size()) return values;
  std::fill(std::copy_n(values, tensor.size() - begin, spare.begin()), spare.end(), 0.0F);
  return spare.data();
}

void encode_range(const Encode op, Range range) {
  if (op.codec == Codec::kFp32) {
    std::memcpy(&op.wire[4 * range.begin], op.values.get<float>() + range.begin, 4 * range.size());
    return;
  }
  Block spare;
  for (Index block = range.begin / kBlock; block * kBlock < range.end; ++block) {
    const float* values = whole_block(op.values, block * kBlock, spare);
    std::byte* wire = &op.wire[block * block_bytes(op.codec)];
    switch (op.codec) {
      case Codec::kFp32: break;
      case Codec::kFp16: encode_fp16(values, wire); break;
      case Codec::kBf16: encode_bf16(values, wire); break;
      case Codec::kBareFp16: encode_halves(values, 1, wire); break;
      case Codec::kVote: encode_vote(values, op.key, op.first_block + block, wire); break;
      case Codec::kOneBit: encode_rotated<1>(values, op.key, op.first_block + block, wire); break;
      case Codec::kTwoBit: encode_rotated<2>(values, op.key, op.first_block + block, wire); break;
      case Codec::kFourBit: encode_rotated<4>(values, op.key, op.first_block + block, wire); break;
    }
  }
}

void sum_exact(const DecodeSum op, Range range) {
  const auto term = [&](int i) { return reinterpret_cast<const float*>(op.terms[i].wire); };
  for_lanes(range, [&](auto at) HWY_ATTR {
    Real sum = at.load(term(0));
    if (!op.addend.empty()) sum = at.load(op.addend.get<float>()) + sum;
    for (int i = 1; i < op.term_count; ++i) sum = sum + at.load(term(i));
    at.store(op.sum.get<float>(), sum);
  });
}

// sum = addend + the block of one term. The addend may be null.
void add_block(const DecodeSum& op, const Encoded& term, Index block, const float* addend,
               float* sum) {
  const auto sink = [&](Whole at, Real value) HWY_ATTR {
    at.store(sum, addend == nullptr ? value : at.load(addend) + value);
  };
  const std::byte* wire = term.wire + block * block_bytes(op.codec);
  switch (op.codec) {
    case Codec::kFp32: break;
    case Codec::kVote: count_votes(op, block, sink); break;
    case Codec::kBareFp16: decode_halves(wire, 1, sink); break;
    case Codec::kFp16: decode_fp16(wire, sink); break;
    case Codec::kBf16: decode_bf16(wire, sink); break;
    case Codec::kOneBit: decode_rotated<1>(wire, term.key, op.first_block + block, sink); break;
    case Codec::kTwoBit: decode_rotated<2>(wire, term.key, op.first_block + block, sink); break;
    case Codec::kFourBit: decode_rotated<4>(wire, term.key, op.first_block + block, sink); break;
  }
}

void sum_range(const DecodeSum& op, Range range) {
  if (op.codec == Codec::kFp32) return sum_exact(op, range);
  Block spare;
  for (Index begin = range.begin; begin < range.end; begin += kBlock) {
    const bool whole = begin + kBlock <= range.end;
    const float* addend = op.addend.empty() ? nullptr : whole_block(op.addend, begin, spare);
    float* sum = whole ? op.sum.get<float>() + begin : spare.data();
    const int turns = op.codec == Codec::kVote ? 1 : op.term_count;  // Votes are counted at once.
    for (int i = 0; i < turns; ++i) {
      add_block(op, op.terms[i], begin / kBlock, i == 0 ? addend : sum, sum);
    }
    if (!whole) std::copy_n(sum, range.end - begin, op.sum.get<float>() + begin);
  }
}

}  // namespace
}  // namespace lockstep::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::ops::cpu {

HWY_EXPORT(encode_range);
HWY_EXPORT(sum_range);

void run(ThreadPool& pool, const Encode& op) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(encode_range), op, op.values.size());
}

void run(ThreadPool& pool, const DecodeSum& op) {
  run_tiles(pool, HWY_DYNAMIC_DISPATCH(sum_range), op, op.sum.size());
}

}  // namespace lockstep::ops::cpu
#endif
