// The codecs: one warp for each block, which never leaves its registers.
#include "ops/cuda/warp_block.cuh"

namespace lockstep::ops::cuda {
namespace {

#include "ops/math/levels.inl"

// Each format encodes a WarpBlock, and decodes one.

template <bool kBrain>
struct Halves {
  static constexpr DType kType = kBrain ? DType::kBf16 : DType::kFp16;

  static LOCKSTEP_LANES void encode(WarpBlock values, Key /*key*/, Index /*block*/,
                                    std::byte* wire) {
    for_parts([&](int part) {
      reinterpret_cast<Pairs<kLanes>*>(wire)[place_of(part) / kLanes] =
          narrow(kType, values.parts[part]);
    });
  }

  static LOCKSTEP_LANES WarpBlock decode(const std::byte* wire, Key /*key*/, Index /*block*/) {
    WarpBlock values;
    for_parts([&](int part) {
      values.parts[part] =
          widen(kType, reinterpret_cast<const Pairs<kLanes>*>(wire)[place_of(part) / kLanes]);
    });
    return values;
  }
};

LOCKSTEP_LANES WarpBlock times(WarpBlock values, float scale) {
  for_parts([&](int part) { values.parts[part] = values.parts[part] * scale; });
  return values;
}

LOCKSTEP_LANES std::uint32_t largest_magnitude_bits(const WarpBlock& values) {
  std::uint32_t largest = 0;
  for_parts([&](int part) {
#pragma unroll
    for (const float value : values.parts[part].v) {
      const std::uint32_t magnitude = bits_of(value) & kMagnitudeMask;
      largest = largest < magnitude ? magnitude : largest;
    }
  });
  return largest_over<kWarp>(largest);
}

LOCKSTEP_LANES float scale_in(const std::byte* wire) {
  return *reinterpret_cast<const float*>(wire);
}

LOCKSTEP_LANES Mask bits_in(const std::byte* wire, int plane, int part) {
  return plane_bits(reinterpret_cast<const std::uint32_t*>(wire) + 1 + plane * kPlaneWords, part);
}

template <int kBits>
LOCKSTEP_LANES void write_planes(float scale, const PlaneWriter (&planes)[kBits], std::byte* wire) {
  if (lane() == 0) *reinterpret_cast<float*>(wire) = scale;
#pragma unroll
  for (int i = 0; i < kBits; ++i)
    planes[i].write(reinterpret_cast<std::uint32_t*>(wire) + 1 + i * kPlaneWords);
}

struct ScaledFp16 {
  static LOCKSTEP_LANES void encode(WarpBlock values, Key key, Index block, std::byte* wire) {
    const Fp16Scale scale = fp16_scale(largest_magnitude_bits(values));
    if (lane() == 0) *reinterpret_cast<float4*>(wire) = {scale.decode, 0, 0, 0};
    Halves<false>::encode(times(values, scale.encode), key, block, wire + kFp16Header);
  }

  static LOCKSTEP_LANES WarpBlock decode(const std::byte* wire, Key key, Index block) {
    return times(Halves<false>::decode(wire + kFp16Header, key, block), scale_in(wire));
  }
};

template <int kBits>
struct Rotated {
  static LOCKSTEP_LANES void encode(WarpBlock values, Key key, Index block, std::byte* wire) {
#pragma unroll 1  // Unrolled, both rounds' random bits would be held at once.
    for (int round = 0; round < 2; ++round) {
      flip(values, key, block, round);
      hadamard(values);
    }
    const float squares =
        sum_of_block([&](int part) { return values.parts[part] * values.parts[part]; });
    const float deviation = sqrtf(squares / kBlock);
    const Real thresholds = dither(Elements<kLanes>{place_of(0), kBlock}.indices(), deviation);
    PlaneWriter planes[kBits];
    const float times_levels = sum_of_block([&](int part) {
      const Real own = values.parts[part];
      return own * quantize<kBits>(own - thresholds, deviation,
                                   [&](int plane, Mask bits) { planes[plane].put(part, bits); });
    });
    write_planes(rotated_scale(squares, times_levels), planes, wire);
  }

  static LOCKSTEP_LANES WarpBlock decode(const std::byte* wire, Key key, Index block) {
    WarpBlock values;
    for_parts([&](int part) {
      values.parts[part] = level_of<kBits>([&](int plane) { return bits_in(wire, plane, part); });
    });
#pragma unroll 1
    for (int round = 1; round >= 0; --round) {
      hadamard(values);
      flip(values, key, block, round);
    }
    return times(values, scale_in(wire));
  }
};

struct Vote {
  static LOCKSTEP_LANES void encode(WarpBlock values, Key key, Index block, std::byte* wire) {
    PlaneWriter signs[1];
    for_parts([&](int part) {
      const Real own = values.parts[part];
      const Mask coins = random_bits(key, block, 0, part);
      signs[0].put(part,
                   lanes<kLanes>([&](int i) { return own.v[i] == 0 ? coins.v[i] : own.v[i] < 0; }));
    });
    write_planes(largest_magnitude_bits(values) == 0 ? 0.0F : 1.0F, signs, wire);
  }

  static LOCKSTEP_LANES WarpBlock decode(const std::byte* wire, Key /*key*/, Index /*block*/) {
    const float weight = scale_in(wire);
    WarpBlock values;
    for_parts(
        [&](int part) { values.parts[part] = select(bits_in(wire, 0, part), 0 - weight, weight); });
    return values;
  }
};

LOCKSTEP_LANES WarpBlock load_block(const ConstTensor& array, Index block) {
  WarpBlock values;
  for_parts([&](int part) {
    values.parts[part] =
        Elements<kLanes>{block * kBlock + place_of(part), array.size()}.load(array.get<float>());
  });
  return values;
}

template <class Format>
LOCKSTEP_KERNEL encode_blocks(const Encode op) {
  const Index stride = block_bytes(op.codec);
  for_own_item<kWarp>(ceil_div(op.values.size(), kBlock), [&](Index block) {
    Format::encode(load_block(op.values, block), op.key, op.first_block + block,
                   op.wire.data() + block * stride);
  });
}

// __grid_constant__ lets the terms be indexed where they lie, without a copy in each thread. On
// Blackwell, decoding four bits needs more registers than the usual bound leaves.
template <class Format>
__global__ __launch_bounds__(
    kThreads,
    kIsBlackwell
        ? 2
        : kResidentBlocks<kThreads>) void sum_blocks(const __grid_constant__ DecodeSum op) {
  const Index stride = block_bytes(op.codec);
  for_own_item<kWarp>(ceil_div(op.sum.size(), kBlock), [&](Index block) {
    WarpBlock sum = load_block(op.addend, block);
#pragma unroll 1
    for (int i = 0; i < op.term_count; ++i) {
      const Encoded& term = op.terms[i];
      const WarpBlock decoded =
          Format::decode(term.wire + block * stride, term.key, op.first_block + block);
      const Mask is_first = i == 0 && op.addend.empty();  // 0 + -0 would lose a sign.
      for_parts([&](int part) {
        sum.parts[part] =
            select(is_first, decoded.parts[part], sum.parts[part] + decoded.parts[part]);
      });
    }
    for_parts([&](int part) {
      Elements<kLanes>{block * kBlock + place_of(part), op.sum.size()}.store(op.sum.get<float>(),
                                                                             sum.parts[part]);
    });
  });
}

LOCKSTEP_KERNEL sum_exact(const __grid_constant__ DecodeSum op) {
  for_each_element<kLanes>({1, op.sum.size()}, [&](Index /*row*/, auto at) {
    const auto term = [&](int i) {
      return at.load(reinterpret_cast<const float*>(op.terms[i].wire));
    };
    Real sum = op.addend.empty() ? term(0) : at.load(op.addend.get<float>()) + term(0);
    for (int i = 1; i < op.term_count; ++i) sum = sum + term(i);
    at.store(op.sum.get<float>(), sum);
  });
}

template <class Use>
void with_format(Codec codec, const Use& use) {
  switch (codec) {
    case Codec::kFp32: break;
    case Codec::kFp16: return use(ScaledFp16{});
    case Codec::kBf16: return use(Halves<true>{});
    case Codec::kBareFp16: return use(Halves<false>{});
    case Codec::kOneBit: return use(Rotated<1>{});
    case Codec::kTwoBit: return use(Rotated<2>{});
    case Codec::kFourBit: return use(Rotated<4>{});
    case Codec::kVote: return use(Vote{});
  }
}

Index grid_for(Index values) { return grid_of_teams<kWarp>(ceil_div(values, kBlock)); }

}  // namespace

void run(const Queue& queue, const Encode& op) {
  if (op.codec == Codec::kFp32 && !op.values.empty()) {
    check(cudaMemcpyAsync(op.wire.data(), op.values.get<float>(), op.values.bytes().size(),
                          cudaMemcpyDefault, queue.stream),
          "cudaMemcpyAsync");
  }
  with_format(op.codec, [&](auto format) {
    launch(queue, "the encoding kernel", encode_blocks<decltype(format)>,
           grid_for(op.values.size()), op);
  });
}

void run(const Queue& queue, const DecodeSum& op) {
  if (op.codec == Codec::kFp32) {
    launch(queue, "the adding kernel", sum_exact, grid_over<kLanes>({1, op.sum.size()}), op);
  }
  with_format(op.codec, [&](auto format) {
    launch(queue, "the decoding kernel", sum_blocks<decltype(format)>, grid_for(op.sum.size()), op);
  });
}

}  // namespace lockstep::ops::cuda
