#include "src/diagnose/known_sum.h"

#include <cmath>
#include <limits>

#include "ops/base/digest.h"

namespace lockstep {
namespace {

constexpr Index kPiece = Index{1} << 20;  // Host memory stays small, however long the vector.
constexpr Index kMostCompared = Index{1} << 16;

float value_of(int rank, Index index) { return Key(rank + 1).uniform(index) - 0.4F; }

}  // namespace

KnownSum::KnownSum(const ProcessGroup& group, Device& device, Stream& stream, Index length)
    : group_(group), stream_(stream), input_(device, length), output_(device, length) {
  std::vector<float> piece;
  for (Index begin = 0; begin < length; begin += kPiece) {
    piece.resize(std::min(kPiece, length - begin));
    for (Index i = 0; i < std::ssize(piece); ++i) piece[i] = value_of(group.rank(), begin + i);
    stream.copy(piece, input_.span().subspan(begin));
    stream.synchronize();
  }
}

double KnownSum::error_of(Communicator& communicator, const Method& method, Floats values) {
  const Index length = output_.size();
  stream_.copy(input_.span(), values);
  if (method.collective == Collective::kAllreduce) {
    communicator.allreduce({method, values, values, Key(1)}, stream_).wait();
  } else {
    communicator.reduce_scatter({method, values, values, Key(1)}, stream_).wait();
    // As twice as many values of 16 bits, which is how a working copy travels.
    const auto [segment, unit] = method.chunking;
    const Tensor halves(Tensor(values).data, DType::kBf16, 1, 2 * length);
    communicator.all_gather(halves, {2 * segment, 2 * unit}, stream_).wait();
  }

  const Index stride =
      length / kMostCompared | 1;  // Odd, so that it visits every offset in a block.
  const bool votes = method.codec == Codec::kVote;
  double errors = 0;
  double power = 0;
  Digest digest;
  for (Index begin = 0; begin < length; begin += kPiece) {
    const std::vector<float> piece =
        read_back(stream_, values.subspan(begin, std::min(kPiece, length - begin)));
    digest.add(std::as_bytes(std::span(piece)));
    for (Index i = std::ssize(piece) - 1; i >= 0; i -= stride) {
      double sum = 0;
      for (int rank = 0; rank < group_.size(); ++rank) {
        const float value = value_of(rank, begin + i);
        sum += votes ? std::copysign(1.0F, value) : value;
      }
      errors += votes ? (sum != 0 && !(piece[i] * sum > 0) ? 1 : 0) : std::pow(piece[i] - sum, 2);
      power += votes ? 1 : sum * sum;
    }
  }
  const std::vector<std::string> digests = group_.all_gather(digest.hex());
  if (std::ranges::count(digests, digests[0]) < group_.size())
    return std::numeric_limits<double>::infinity();
  return errors == 0 ? 0 : votes ? errors / power : std::sqrt(errors / power);
}

Method scatter_with(Codec codec, const ProcessGroup& group, const Device& device) {
  Method method{.codec = codec, .collective = Collective::kReduceScatter};
  method.chunking = Communicator::chunking_for(method, group.size(), device);
  return method;
}

double KnownSum::allowed_error(const Method& method) const {
  const double hops = std::sqrt(group_.size() + 1);
  if (method.codec == Codec::kVote) return 1e-4;  // A value that is exactly zero votes by coin.
  if (codec_noise(method.codec) > 0) return 2 * std::sqrt(codec_noise(method.codec));
  return hops * (method.codec == Codec::kFp32   ? 0x1p-22
                 : method.codec == Codec::kFp16 ? 0x1p-10
                                                : 0x1p-7);
}

}  // namespace lockstep
