#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/codec_ops.h"

// How an update lies in memory and on the wire. In memory the tensors follow each other with no
// gaps. On the wire each is cut into pieces, which are encoded apart, so that threads and ranks can
// share them out without changing a bit.
namespace lockstep::outer {

enum class Role {
  kWeight,
  kEmbedding,   // It takes at least 4 bits of a dense codec.
  kTable,       // At least 16, which keep noise out of the many rows that no worker has touched.
  kStatistics,  // Not trained, as batchnorm's. They travel exactly, and take the plain mean.
};

struct TensorInfo {
  std::string name;
  std::vector<Index> shape;
  Role role = Role::kWeight;
};

constexpr double kDefaultSparseShare = 1.0 / 16;
// A sparse update arrives shorter than it was, since its remainder fades. With a momentum of
// 0.5, a rate above 1.5 would make weights oscillate that a round takes all the way to their best.
constexpr double default_outer_rate(bool is_sparse) { return is_sparse ? 1.4 : 1; }

// What all workers of a run must have alike, beside their tensors.
struct Rule {
  int workers = 1;
  Codec codec = Codec::kFp32;
  double sparse_share = 0;  // If it is not 0, the sparse codec takes the place of `codec`.
  double rate = 1;          // These two are of the outer Nesterov step.
  double momentum = 0;
  std::uint64_t seed = 0;

  bool is_sparse() const { return sparse_share > 0; }
};

struct Piece {
  Index tensor;
  Index first_block;  // In its tensor.
  Range values;
  Range bytes;
  Codec codec;
  double sparse_share;
  bool is_trained;
};

// One worker's share in a mean.
struct Term {
  int worker;
  float weight;
  ConstBytes wire;  // Of the piece.
};

class Layout {
 public:
  // Stands for a worker's number, where the mean of all workers is encoded.
  static constexpr int kMean = -1;

  Layout(std::vector<TensorInfo> tensors, const Rule& rule, int threads = 1);

  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  const Rule& rule() const { return rule_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  Range range_of(size_t tensor) const { return {starts_[tensor], starts_[tensor + 1]}; }
  Index values() const { return starts_.back(); }
  Index bytes() const { return pieces_.empty() ? 0 : pieces_.back().bytes.end; }

  // With more than two workers, the ranks of a job each sum a part of a dense update and send it
  // back encoded. Sites round their means in the same way, to get the same bits.
  bool encodes_mean() const { return !rule_.is_sparse() && rule_.workers > 2; }

  // Visits a range of the pieces on several threads, with denormals flushed, and with scratch
  // memory of the piece's length. The four functions below must be called from there.
  using Visit = std::function<void(const Piece&, Floats scratch)>;
  void for_each(Range pieces, const Visit& visit) const;
  void for_each(const Visit& visit) const { for_each({0, std::ssize(pieces_)}, visit); }

  void encode(const Piece& piece, Index round, int worker, ConstFloats values, Bytes wire) const;
  // Returns false for bytes that no encoder writes.
  bool decode(const Piece& piece, Index round, int worker, ConstBytes wire, Floats values) const;
  // Adds the terms in their order.
  void sum(const Piece& piece, Index round, std::span<const Term> terms, Floats values) const;
  // The same, and then rounded if `encodes_mean`.
  void mean(const Piece& piece, Index round, std::span<const Term> terms, Floats values) const;

  // The name of a tensor that does not decode to moderate values, or nothing.
  std::string unsound_tensor(Index round, int worker, ConstBytes update) const;

 private:
  std::vector<TensorInfo> tensors_;
  Rule rule_;
  int threads_;
  std::vector<Index> starts_{0};
  std::vector<Piece> pieces_;
};

// Whether they are finite, and so small that the codecs' sums of squares are.
bool are_moderate(ConstFloats values);

}  // namespace lockstep::outer
