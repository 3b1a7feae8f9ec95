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
  // Those matrices lie in these ranges of the flat buffers, which rise.
  const std::vector<Range>& ranges() const { return ranges_; }

  // Overwrites `directions`, which are in the layout of the parameters.
  void step(Floats directions, float rate, float decay);

 private:
  struct Share {
    Range range;
    int rank;
  };

  void share_out(const std::vector<Parameter*>& in_order);
  void orthogonalize(const Tensor& matrix, const double* squares);

  Stream& stream_;
  std::vector<const Parameter*> matrices_;
  std::vector<Range> ranges_;
  std::optional<Communicator> sharers_;
  std::vector<Share> shares_;
  std::vector<bool> is_mine_;  // By matrix.
  DType type_;
  Buffer<double> squares_;
  Buffer<std::byte> iterate_;
  Buffer<std::byte> gram_;
  Buffer<float> product_;
};

}  // namespace lockstep
