// Turns rotated values into 1, 2 or 4 bits and back. See README.md.
//
// Plane 0 holds the signs, and the others the number of the magnitude, high bit first. Thresholds
// and magnitudes are those that Max (1960) gives for a normal distribution.

// `bit(plane)` gives a mask for `select`.
template <int kBits, class Bit>
LOCKSTEP_LANES Real level_of(const Bit& bit) {
  Real magnitude = 1.0F;
  if constexpr (kBits == 2) {
    magnitude = select(bit(1), 1.510F, 0.4528F);
  } else if constexpr (kBits == 4) {
    magnitude = select(
        bit(1), select(bit(2), select(bit(3), 2.733F, 2.069F), select(bit(3), 1.618F, 1.256F)),
        select(bit(2), select(bit(3), 0.9424F, 0.6568F), select(bit(3), 0.3881F, 0.1284F)));
  }
  return select(bit(0), -magnitude, magnitude);
}

// A block with one outlier rotates onto a lattice of spacing 2 / sqrt(kBlock) deviations, and 3.5%
// of its values land on zero. The rest of the block, however faint, would decide all their signs,
// and bias the block by 3%. Thresholds that are spread over half a spacing remove that bias.
LOCKSTEP_LANES Real dither(Word index, float deviation) {
  return (to_real(index & 15U) + 0.5F) * (0.0441942F / 16 * deviation);
}

// Hands each plane's bit to put(plane, mask), and returns the level that they stand for.
template <int kBits, class Put>
LOCKSTEP_LANES Real quantize(Real dithered, float deviation, const Put& put) {
  const Real size = abs(dithered);
  const auto sign = dithered < 0.0F;
  auto high = sign;
  auto middle = sign;
  auto low = sign;
  put(0, sign);
  if constexpr (kBits > 1) {
    high = (kBits == 2 ? 0.9816F : 1.099F) * deviation < size;
    put(1, high);
  }
  if constexpr (kBits == 4) {
    middle = select(high, 1.844F, 0.5224F) * deviation < size;
    low =
        select(high, select(middle, 2.401F, 1.437F), select(middle, 0.7996F, 0.2582F)) * deviation <
        size;
    put(2, middle);
    put(3, low);
  }
  const decltype(high) bits[] = {sign, high, middle, low};
  return level_of<kBits>([&](int plane) LOCKSTEP_LAMBDA { return bits[plane]; });
}
