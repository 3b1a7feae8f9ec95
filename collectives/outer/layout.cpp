#include "collectives/outer/layout.h"

#include <atomic>
#include <cmath>
#include <cstring>

#include "collectives/outer/sparse.h"
#include "collectives/tensor_codec.h"
#include "ops/base/error.h"
#include "ops/base/text.h"
#include "ops/cpu/kernels.h"

namespace lockstep::outer {
namespace {

constexpr Index kPieceValues = 8 * kSparseChunk;
constexpr Index kMostValues = Index{1} << 38;

// A piece with all but its place.
Piece piece_like(const TensorInfo& tensor, Index values, const Rule& rule) {
  Piece piece{.codec = Codec::kFp32, .is_trained = tensor.role != Role::kStatistics};
  if (!piece.is_trained) return piece;
  const Compression compression =
      compression_for(std::ssize(tensor.shape), values, tensor.role == Role::kEmbedding);
  if (rule.is_sparse()) {
    // In fp32, one value in a hundred would take half of all bytes.
    piece.sparse_share = compression == Compression::kNone ? 1 : rule.sparse_share;
  } else if (tensor.role == Role::kTable) {
    piece.codec = block_bytes(rule.codec) < block_bytes(Codec::kBf16) ? Codec::kFp16 : rule.codec;
  } else {
    piece.codec = codec_for(compression, rule.codec);
  }
  return piece;
}

// Calls visit(values, kept, bytes) for each chunk of a sparse piece, and returns their bytes.
template <class Visit>
Index for_each_chunk(const Piece& piece, const Visit& visit) {
  Index end = 0;
  for_each_piece(piece.values.size(), kSparseChunk, [&](Range chunk) {
    const auto kept =
        static_cast<Index>(std::ceil(piece.sparse_share * static_cast<double>(chunk.size())));
    const Range bytes{end, end + sparse_bytes(chunk.size(), kept)};
    visit(chunk, kept, bytes);
    end = bytes.end;
  });
  return end;
}

Index bytes_of(const Piece& piece) {
  return piece.sparse_share > 0 ? for_each_chunk(piece, [](Range, Index, Range) {})
                                : encoded_bytes(piece.codec, piece.values.size());
}

Key key_of(const Rule& rule, const Piece& piece, Index round, int worker) {
  return key_for(rule.seed, Purpose::kCodec).with(round).with(worker).with(piece.tensor);
}

}  // namespace

Layout::Layout(std::vector<TensorInfo> tensors, const Rule& rule, int threads)
    : tensors_(std::move(tensors)), rule_(rule), threads_(threads) {
  if (!(rule.sparse_share >= 0 && rule.sparse_share <= 1))
    refuse("the sparse share must lie between 0 and 1, not at {}.", rule.sparse_share);
  if (!(rule.rate > 0 && rule.rate < 1e30 && rule.momentum >= 0 && rule.momentum < 1))
    refuse("the outer step needs a rate above 0 and a momentum from 0 to below 1, not {} and {}.",
           rule.rate, rule.momentum);
  for (const TensorInfo& tensor : tensors_) {
    Index count = 1;
    for (const Index size : tensor.shape) {
      if (size < 0 || size > (kMostValues - values()) / std::max<Index>(1, count))
        refuse("{} cannot have the shape {}.", printable(tensor.name), format_shape(tensor.shape));
      count *= size;
    }
    Piece piece = piece_like(tensor, count, rule);
    piece.tensor = std::ssize(starts_) - 1;
    for_each_piece(count, kPieceValues, [&](Range part) {
      piece.first_block = part.begin / kBlock;
      piece.values = {values() + part.begin, values() + part.end};
      piece.bytes = {bytes(), bytes() + round_up(bytes_of(piece), rule.is_sparse() ? 1 : 16)};
      pieces_.push_back(piece);
    });
    starts_.push_back(values() + count);
  }
}

void Layout::for_each(Range pieces, const Visit& visit) const {
  constexpr Index kPiecesOfATask = 16;
  ops::cpu::ThreadPool pool(threads_);
  pool.for_tiles(pieces.size(), kPiecesOfATask, [&](Range some) {
    std::vector<float> scratch(kPieceValues);
    for (const Piece& piece : slice(slice(std::span(pieces_), pieces), some))
      visit(piece, Floats(scratch).first(piece.values.size()));
  });
}

void Layout::encode(const Piece& piece, Index round, int worker, ConstFloats values,
                    Bytes wire) const {
  if (piece.sparse_share > 0) {
    for_each_chunk(piece, [&](Range chunk, Index kept, Range bytes) {
      encode_sparse(slice(values, chunk), kept, slice(wire, bytes));
    });
    return;
  }
  ops::cpu::ThreadPool alone(1);
  ops::cpu::run(alone, ops::Encode{piece.codec, values, wire, key_of(rule_, piece, round, worker),
                                   piece.first_block});
}

bool Layout::decode(const Piece& piece, Index round, int worker, ConstBytes wire,
                    Floats values) const {
  bool is_whole = true;
  if (piece.sparse_share > 0) {
    for_each_chunk(piece, [&](Range chunk, Index kept, Range bytes) {
      is_whole &= decode_sparse(slice(wire, bytes), kept, slice(values, chunk));
    });
  } else if (piece.codec == Codec::kFp32) {
    std::memcpy(values.data(), wire.data(), values.size_bytes());  // It may not be aligned.
  } else {
    ops::cpu::ThreadPool alone(1);
    const ops::Encoded term{wire.data(), key_of(rule_, piece, round, worker)};
    ops::cpu::run(alone, ops::DecodeSum{piece.codec, {}, {term}, 1, values, piece.first_block});
  }
  return is_whole;
}

void Layout::sum(const Piece& piece, Index round, std::span<const Term> terms,
                 Floats values) const {
  std::ranges::fill(values, 0.0F);
  std::vector<float> decoded(values.size());
  for (const Term& term : terms) {
    decode(piece, round, term.worker, term.wire, decoded);
    const float weight = term.weight;
    for (size_t i = 0; i < values.size(); ++i) values[i] += weight * decoded[i];
  }
}

void Layout::mean(const Piece& piece, Index round, std::span<const Term> terms,
                  Floats values) const {
  sum(piece, round, terms, values);
  if (!encodes_mean()) return;
  std::vector<std::byte> wire(piece.bytes.size());
  encode(piece, round, kMean, values, wire);
  decode(piece, round, kMean, wire, values);
}

std::string Layout::unsound_tensor(Index round, int worker, ConstBytes update) const {
  std::atomic<const Piece*> unsound = nullptr;
  for_each([&](const Piece& piece, Floats values) {
    // A codec's noise may take a moderate value a little past the bound.
    const bool is_whole = decode(piece, round, worker, slice(update, piece.bytes), values);
    for (float& value : values) value *= 0x1p-8F;
    if (!is_whole || !are_moderate(values)) unsound = &piece;
  });
  return unsound == nullptr ? "" : tensors_[unsound.load()->tensor].name;
}

bool are_moderate(ConstFloats values) {
  constexpr float kLargest = 1e12F;
  std::uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, bits_of(value) & kMagnitudeMask);
  return largest < bits_of(kLargest);
}

}  // namespace lockstep::outer
