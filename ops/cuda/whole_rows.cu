// The ops that need sums over whole rows: norms, softmaxes and losses.
#include "ops/cuda/elements.cuh"

namespace lockstep::ops::cuda {
namespace {

using Real = Reals<kHalfLanes>;
using Word = Words<kHalfLanes>;
#include "ops/math/all.inl"

// A warp serves a row up to this width, and a block a wider one.
constexpr Index kWidestWarpRow = 1024;
// The logits of a large vocabulary get a large block. Then few rows are under way at a time, and
// the second pass over each finds it in the L2 cache.
constexpr Index kWidestBlockRow = 16384;
constexpr int kLargeBlock = 512;

// The warp or the block that serves a row. A thread always gets the same columns.
template <int kTeam>
struct Team {
  using At = Elements<kHalfLanes>;

  template <class Body>
  LOCKSTEP_LANES void each(const Body& body) const {
    for (Index offset = threadIdx.x % kTeam * kHalfLanes; offset < columns;
         offset += kTeam * kHalfLanes) {
      body(At{offset, columns});
    }
  }
  template <class Body>
  LOCKSTEP_LANES float sum(const Body& body) const {
    Real sums = 0.0F;
    each([&](At at) { sums = sums + at.inside(body(at)); });
    return total(sums);
  }
  LOCKSTEP_LANES float total(Real own) const { return sum_over<kTeam>(sum_of_lanes(own)); }
  template <class Body>
  LOCKSTEP_LANES float largest(const Body& body) const {
    Real best = kLowest;
    each([&](At at) { best = larger(best, at.inside(body(at), kLowest)); });
    return largest_over<kTeam>(largest_of_lanes(best));
  }
  // Only the thread that owns the column touches it, since that thread may overwrite it later.
  LOCKSTEP_LANES float read(const ConstTensor& tensor, Index row, Index column) const {
    const bool serves = column / kHalfLanes % kTeam == threadIdx.x % kTeam;
    return sum_over<kTeam>(serves ? tensor.read(row, column) : 0.0F);
  }
  LOCKSTEP_LANES bool leads() const { return threadIdx.x % kTeam == 0; }

  Index columns;
};

template <int kTeam>
constexpr int kBlockOf = kTeam > kThreads ? kTeam : kThreads;

template <class Chosen, int kTeam>
LOCKSTEP_KERNEL_OF(kBlockOf<kTeam>)
apply_to_whole_rows(const Chosen op, Extent extent) {
  for_each_item<kTeam>(extent.rows,
                       [&](Index row) { apply(op, row, Team<kTeam>{extent.columns}); });
}

template <int kTeam, class Chosen>
void launch_teams(const Queue& queue, const Chosen& op) {
  const Extent extent = op.whole_rows();
  launch<kBlockOf<kTeam>>(queue, "a kernel over whole rows", apply_to_whole_rows<Chosen, kTeam>,
                          blocks_for(extent.rows * std::min(kTeam, kThreads)), op, extent);
}

template <class Chosen>
void launch_whole_rows(const Queue& queue, const Chosen& op) {
  if constexpr (WholeRowOp<Chosen>) {
    const Index columns = op.whole_rows().columns;
    if constexpr (std::is_same_v<Chosen, SoftmaxLoss>) {
      if (columns > kWidestBlockRow) return launch_teams<kLargeBlock>(queue, op);
    }
    columns > kWidestWarpRow ? launch_teams<kThreads>(queue, op) : launch_teams<kWarp>(queue, op);
  }
}

}  // namespace

void run_whole_rows(const Queue& queue, const Op& op) {
  std::visit([&](const auto& chosen) { launch_whole_rows(queue, chosen); }, op);
}

}  // namespace lockstep::ops::cuda
