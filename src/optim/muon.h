#pragma once

#include "collectives/communicator.h"
#include "src/model/parameters.h"

namespace lockstep {

// Muon's step for the hidden matrices: it replaces each one's direction by the nearest orthogonal
// matrix, roughly. See Jordan et al. 2024, and for the scale, Liu et al. 2025 (arXiv 2502.16982).
class Muon {
 public:
  // The ranks of `group` hold the same gradient, and construct it together.
  Muon(const Parameters& parameters, const ProcessGroup& group, Backend backend, Device& device,
       Stream& stream);

  static bool takes(const Parameter& parameter) {
    return parameter.is_hidden_matrix && !parameter.is_frozen;
  }
  // Matrices of one shape have their products batched. A batched product may round differently with
  // another count, so batches follow from the model alone, and ranks share out whole ones.
  using Matrices = std::vector<const Parameter*>;
  static std::vector<Matrices> batches_of(const Parameters& parameters, bool on_cpu);
  static double cost_of(const Matrices& batch);

  // Those matrices lie in these ranges of the flat buffers, which rise.
  const std::vector<Range>& ranges() const { return ranges_; }

  // Overwrites `directions`, which are in the layout of the parameters.
  void step(Floats directions, float rate, float decay);

 private:
  struct MatrixBatch {
    Matrices matrices;
    // Cuts them into runs that are evenly spaced in the flat buffers. One op takes a whole run.
    std::vector<Range> runs;
    bool is_mine = true;

    Index count() const { return std::ssize(matrices); }
    // A row for each matrix of the run. `first` is the first one's place in some flat buffer.
    Tensor rows_of(Range run, const Tensor& first) const;
  };

  struct Share {
    Range range;
    int rank;
  };

  void share_out();
  void orthogonalize(const MatrixBatch& batch, Floats directions, const double* squares);
  void apply(const MatrixBatch& batch, Floats directions, float rate, float decay) const;

  const Parameters& parameters_;
  Stream& stream_;
  std::vector<MatrixBatch> batches_;
  std::vector<Range> ranges_;
  std::optional<Communicator> sharers_;  // Without a partition, ranks send each other the results.
  std::vector<Share> shares_;
  DType type_;
  Buffer<double> squares_;
  Buffer<std::byte> iterate_;
  Buffer<std::byte> gram_;
  Buffer<float> product_;
};

}  // namespace lockstep
