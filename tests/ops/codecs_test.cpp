#include <limits>

#include "tests/support/backends.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

constexpr std::array kEveryCodec{Codec::kFp32,   Codec::kFp16,   Codec::kBf16,
                                 Codec::kOneBit, Codec::kTwoBit, Codec::kFourBit};
// With the noise that follows from the distortions in Max (1960), and from the dither.
constexpr std::array<std::pair<Codec, double>, 3> kRotated{
    {{Codec::kOneBit, 0.571}, {Codec::kTwoBit, 0.133}, {Codec::kFourBit, 0.0102}}};

// IEEE 754's definition, which shares nothing with the bit tricks under test.
double value_of_half(int half) {
  const int exponent = (half >> 10) & 31;
  const int fraction = half & 1023;
  const double magnitude = exponent == 0   ? std::ldexp(fraction, -24)
                           : exponent < 31 ? std::ldexp(1024 + fraction, exponent - 25)
                           : fraction == 0 ? std::numeric_limits<double>::infinity()
                                           : std::numeric_limits<double>::quiet_NaN();
  return half >= 0x8000 ? -magnitude : magnitude;
}

class Codecs : public OnBackend {
 protected:
  Bytes encode(Codec codec, const Vector& values, Key key = Key(1), Index first_block = 0) {
    const Bytes wire = blank<std::byte>(encoded_bytes(codec, std::ssize(values)));
    run(ops::Encode{codec, upload(values), wire, key, first_block});
    return wire;
  }

  Vector decode(Codec codec, Bytes wire, Index length, Key key = Key(1)) {
    const Floats sum = blank(length);
    run(ops::DecodeSum{codec, {}, {{{wire.data(), key}}}, 1, sum});
    return download(sum);
  }

  Vector round_trip(Codec codec, const Vector& values) {
    return decode(codec, encode(codec, values), std::ssize(values));
  }

  // Every block has its own rotation, so copies of a block are independent trials.
  Exact mean_of_trials(Codec codec, const Vector& block, Index trials) {
    Vector copies;
    for (Index i = 0; i < trials; ++i) copies.insert(copies.end(), block.begin(), block.end());
    const Vector decoded = round_trip(codec, copies);
    Exact mean(kBlock);
    for (Index i = 0; i < std::ssize(decoded); ++i) {
      mean[i % kBlock] += decoded[i] / static_cast<double>(trials);
    }
    return mean;
  }
};

TEST_P(Codecs, Fp16DecodesEveryHalf) {
  constexpr int kHalves = 1 << 16;
  std::vector<std::byte> wire(encoded_bytes(Codec::kFp16, kHalves));
  for (int half = 0; half < kHalves; ++half) {
    std::byte* block = &wire[half / kBlock * block_bytes(Codec::kFp16)];
    const float scale = 1;
    std::memcpy(block, &scale, 4);
    std::memcpy(block + kFp16Header + half % kBlock * 2, &half, 2);
  }
  const Vector decoded = decode(Codec::kFp16, upload(wire), kHalves);
  for (int half = 0; half < kHalves; ++half) {
    const double expected = value_of_half(half);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(decoded[half]) : decoded[half] == expected)
        << half;
  }
}

TEST_P(Codecs, Fp16RoundsToNearestEvenAroundEveryHalf) {
  Vector values;
  Exact expected;
  const auto add = [&](double value, double rounded) {
    if (values.size() % kBlock == 0) {  // Pins the block's scale at 1.
      values.push_back(20000);
      expected.push_back(20000);
    }
    values.push_back(static_cast<float>(value));
    expected.push_back(rounded);
  };
  // Scaling leaves no magnitude above 2^15.
  for (const int sign : {0, 0x8000}) {
    for (int half = sign; half < sign + 0x7800; ++half) {
      const double low = value_of_half(half);
      const double high = value_of_half(half + 1);
      const auto middle = static_cast<float>((low + high) / 2);
      add(low, low);
      add(std::nextafter(middle, static_cast<float>(low)), low);
      add(middle, half % 2 == 0 ? low : high);
      add(std::nextafter(middle, static_cast<float>(high)), high);
    }
  }
  EXPECT_TRUE(close(round_trip(Codec::kFp16, values), expected, 0));
}

TEST_P(Codecs, Fp16KeepsItsPrecisionAtEveryScale) {
  for (const float scale : {1e-30F, 1e-8F, 1.0F, 60000.0F, 1e30F}) {
    const Vector values = normal_values(1500, 3, scale);
    EXPECT_TRUE(close(round_trip(Codec::kFp16, values), values, 0x1p-11, scale * 1e-6)) << scale;
  }
}

TEST_P(Codecs, Bf16RoundsToEightBits) {
  const Vector values = normal_values(1500, 4);
  Exact expected;
  for (const float value : values) {
    const int shift = 7 - std::ilogb(value);
    expected.push_back(std::ldexp(std::nearbyint(std::ldexp(double{value}, shift)), -shift));
  }
  EXPECT_TRUE(close(round_trip(Codec::kBf16, values), expected, 0));
}

TEST_P(Codecs, RotatedCodecsAddTheNoiseThatTheoryGives) {
  const Vector values = normal_values(200 * kBlock, 5);
  for (const auto& [codec, noise] : kRotated) {
    EXPECT_NEAR(noise_in(round_trip(codec, values), values), noise, 0.04 * noise);
  }
}

TEST_P(Codecs, RotatedCodecsAreRightOnAverage) {
  constexpr Index kTrials = 1500;
  Vector sparse(kBlock);
  sparse[0] = 1;
  sparse[1] = 0.5;
  Vector outlier = normal_values(kBlock, 6, 0.01F);
  outlier[77] = 100;
  for (const Vector& block : {normal_values(kBlock, 7), sparse, outlier, Vector(kBlock, 3)}) {
    // Without bias the noise falls with the trials. With one bit, a single round would leave 0.25
    // on `sparse`, and no dither 0.001 on `outlier`.
    for (const auto& [codec, noise] : kRotated) {
      EXPECT_LT(noise_in(mean_of_trials(codec, block, kTrials), block), 1.5 * noise / kTrials);
    }
  }
}

TEST_P(Codecs, ZerosStayZeros) {
  for (const Codec codec : kEveryCodec) {
    EXPECT_TRUE(close(round_trip(codec, Vector(700)), Vector(700), 0));
  }
}

TEST_P(Codecs, AValueThatIsNotFiniteDoesNotVanish) {
  for (const Codec codec : kEveryCodec) {
    for (const float bad : {std::nanf(""), std::numeric_limits<float>::infinity()}) {
      Vector values = normal_values(kBlock, 8);
      values[100] = bad;
      EXPECT_FALSE(std::isfinite(round_trip(codec, values)[100]));
    }
  }
}

TEST_P(Codecs, TermsAreAddedToTheAddendInOrder) {
  constexpr Index kLength = 1111;
  for (const Codec codec : kEveryCodec) {
    Vector expected = normal_values(kLength, 9);
    const Floats sum = upload(expected);
    ops::DecodeSum op{.codec = codec, .addend = sum, .term_count = ops::kMaxTerms, .sum = sum};
    for (int term = 0; term < ops::kMaxTerms; ++term) {
      const Bytes wire = encode(codec, normal_values(kLength, 10 + term), Key(term));
      op.terms[term] = {wire.data(), Key(term)};
      const Vector decoded = decode(codec, wire, kLength, Key(term));
      for (Index i = 0; i < kLength; ++i) expected[i] += decoded[i];
    }
    run(op);
    EXPECT_TRUE(same_bits(download(sum), expected));
  }
}

TEST_P(Codecs, CuttingAVectorChangesNoByte) {
  const Vector values = normal_values(3 * kBlock + 5, 20);
  for (const Codec codec : kEveryCodec) {
    const Bytes whole = encode(codec, values);
    const Bytes rest = encode(codec, Vector(values.begin() + kBlock, values.end()), Key(1), 1);
    EXPECT_EQ(download(rest), download(whole.subspan(block_bytes(codec))));
  }
}

LOCKSTEP_TEST_ON(every_backend(), Codecs);

// Ranks on unlike nodes decode the same messages, and their replicas must stay equal.
TEST(CodecsOfAllBackends, GiveTheSameBits) {
  const Vector values = normal_values(20 * kBlock + 33, 21);
  for (const Codec codec : kEveryCodec) {
    Vector first;
    for (const Backend& backend : every_backend()) {
      Bench bench(backend);
      const Bytes wire = bench.blank<std::byte>(encoded_bytes(codec, std::ssize(values)));
      const Floats sum = bench.upload(values);
      bench.run(ops::Encode{codec, sum, wire, Key(2)});
      bench.run(ops::DecodeSum{codec, sum, {{{wire.data(), Key(2)}}}, 1, sum});
      if (first.empty()) first = bench.download(sum);
      EXPECT_TRUE(same_bits(bench.download(sum), first)) << backend;
    }
  }
}

TEST(Half, EveryValueSurvivesBothConversions) {
  for (int half = 0; half < 1 << 16; ++half) {
    const double value = value_of_half(half);
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(from_fp16(to_fp16(from_fp16(half)))));
    } else {
      ASSERT_EQ(from_fp16(half), value);
      ASSERT_EQ(to_fp16(static_cast<float>(value)), half);
    }
  }
  EXPECT_EQ(to_fp16(65519.0F), 0x7bff);
  EXPECT_EQ(to_fp16(65520.0F), 0x7c00);
}

}  // namespace
}  // namespace lockstep::test
