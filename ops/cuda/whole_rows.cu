// The ops that need sums over whole rows: norms, softmaxes and losses.
#include "ops/cuda/variants.cuh"

namespace lockstep::ops::cuda {
namespace {

// A warp serves a row up to this width, or twice that if its threads hold 16 values. A block serves
// a wider one.
constexpr Index kWidestWarpRow = 1024;
// The logits of a large vocabulary get a block that has a multiprocessor to itself. Then few rows
// are under way at a time, and the second pass over each finds it in the L2 cache.
constexpr Index kWidestBlockRow = 16384;
constexpr int kLargeBlock = 1024;

// A thread's running sum. It folds each term's lanes at once, and so takes a single register.
struct ThreadSum {
  template <int kCount>
  LOCKSTEP_LANES ThreadSum operator+(Reals<kCount> term) const {
    return {value + sum_of_lanes(term)};
  }
  template <int kCount>
  LOCKSTEP_LANES ThreadSum operator-(Reals<kCount> term) const {
    return {value - sum_of_lanes(term)};
  }

  float value = 0;
};

// The warp or the block that serves a row. A thread always gets the same columns. With kIsRagged,
// the row may end in a part of a vector, which the variant's own `at` cannot take.
template <class Variant, int kTeam, bool kIsRagged>
struct Team {
  static constexpr int kWidth = Variant::kWidth;

  template <class Body>
  LOCKSTEP_LANES void each(const Body& body) const {
    const Index rest = kIsRagged ? columns & (kWidth - 1) : 0;
    const Index end = columns - rest;
#pragma unroll 1
    for (Index offset = threadIdx.x % kTeam * kWidth; offset < end;
         offset += kTeam * Variant::kCount) {
      body(Variant::at(offset, end, kTeam * kWidth));
    }
    if constexpr (kIsRagged) {
      if (rest > 0 && serves(end)) body(Elements<Variant::kCount>{end, end + rest});
    }
  }
  template <class Body>
  LOCKSTEP_LANES float sum(const Body& body) const {
    ThreadSum own;
    each([&](auto at) { own = own + at.inside(body(at)); });
    return total(own);
  }
  LOCKSTEP_LANES float total(ThreadSum own) const { return sum_over<kTeam>(own.value); }
  template <class Body>
  LOCKSTEP_LANES float largest(const Body& body) const {
    float best = kLowest;
    each([&](auto at) { best = fmaxf(best, largest_of_lanes(at.inside(body(at), kLowest))); });
    return largest_over<kTeam>(best);
  }
  // Only the thread that owns the column touches it, since that thread may overwrite it later.
  LOCKSTEP_LANES float read(const ConstTensor& tensor, Index row, Index column) const {
    return sum_over<kTeam>(serves(column) ? tensor.read(row, column) : 0.0F);
  }
  LOCKSTEP_LANES bool serves(Index column) const {
    return column / kWidth % kTeam == threadIdx.x % kTeam;
  }
  LOCKSTEP_LANES bool leads() const { return threadIdx.x % kTeam == 0; }

  Index columns;
};

template <class Variant, int kTeam, bool kIsRagged>
LOCKSTEP_LANES ThreadSum empty_sum(Team<Variant, kTeam, kIsRagged> /*team*/) {
  return {};
}

template <int kTeam>
constexpr int kBlockOf = kTeam > kThreads ? kTeam : kThreads;

template <class Chosen, class Variant, int kTeam>
LOCKSTEP_KERNEL_OF(kBlockOf<kTeam>)
apply_to_whole_rows(Chosen op, Extent extent) {
  constexpr bool kIsRagged = FastPath<Chosen>::kTakesAnyWidth && !std::is_same_v<Variant, General>;
  Variant::fix_types(op);
  for_own_item<kTeam>(extent.rows, [&](Index row) {
    MathOf<Variant::kCount>::apply_at(op, row, Team<Variant, kTeam, kIsRagged>{extent.columns});
  });
}

template <int kTeam, class Variant, class Chosen>
void launch_teams(const Queue& queue, const Chosen& op) {
  const Extent extent = op.whole_rows();
  launch<kBlockOf<kTeam>>(queue, "a kernel over whole rows",
                          apply_to_whole_rows<Chosen, Variant, kTeam>,
                          grid_of_teams<kTeam>(extent.rows), op, extent);
}

template <class Variant, class Chosen>
void launch_for_width(const Queue& queue, const Chosen& op) {
  const Index columns = op.whole_rows().columns;
  if constexpr (std::is_same_v<Chosen, SoftmaxLoss>) {
    if (columns > kWidestBlockRow) return launch_teams<kLargeBlock, Variant>(queue, op);
  }
  columns > kWidestWarpRow* ceil_div(Variant::kCount, kHalfLanes)
      ? launch_teams<kThreads, Variant>(queue, op)
      : launch_teams<kWarp, Variant>(queue, op);
}

template <class Chosen>
void launch_whole_rows(const Queue& queue, const Chosen& op) {
  if constexpr (WholeRowOp<Chosen>) {
    with_variant(op, op.whole_rows().columns,
                 [&]<class Variant>(Variant /*variant*/) { launch_for_width<Variant>(queue, op); });
  }
}

}  // namespace

void run_whole_rows(const Queue& queue, const Op& op) {
  std::visit([&](const auto& chosen) { launch_whole_rows(queue, chosen); }, op);
}

}  // namespace lockstep::ops::cuda
