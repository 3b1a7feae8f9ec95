// Sums, and the ops that need them over whole rows. There are no atomics: every sum has an order
// that its shape decides.

#include "ops/cuda/lanes.cuh"

namespace lockstep::ops::cuda {
namespace {

#include "ops/math/layers.inl"
#include "ops/math/whole_rows.inl"

// A warp serves a row up to this width, and a block a wider one.
constexpr Index kWidestWarpRow = 1024;

template <class Chosen, int kTeam>
LOCKSTEP_KERNEL apply_to_whole_rows(const Chosen op, Extent extent) {
  for_each_item<kTeam>(extent.rows,
                       [&](Index row) { apply(op, row, Team<kTeam>{extent.columns}); });
}

template <class Chosen>
void launch_whole_rows(const Queue& queue, const Chosen& op) {
  if constexpr (WholeRowOp<Chosen>) {
    const Extent extent = op.whole_rows();
    const bool wide = extent.columns > kWidestWarpRow;
    launch(queue, "a kernel over whole rows",
           wide ? apply_to_whole_rows<Chosen, kThreads> : apply_to_whole_rows<Chosen, kWarp>,
           blocks_for(extent.rows * (wide ? kThreads : kWarp)), op, extent);
  }
}

// A lone block adds its sum to the total. Otherwise each leaves a partial sum.
LOCKSTEP_KERNEL add_up_blocks(const AddUp op, double* partials) {
  Real own = 0.0F;
  for_each_quad(std::ssize(op.values), [&](Quad at) {
    const Real value = at.load(op.values.data());
    own = own + (op.summand == Summand::kSquare ? value * value : value);
  });
  const double sum = sum_over<kThreads>(static_cast<double>(sum_of_lanes(own)));
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    *op.total += sum;
  } else {
    partials[blockIdx.x] = sum;
  }
}

LOCKSTEP_KERNEL add_up_partials(const double* partials, Index count, double* total) {
  double own = 0;
  for_each_item(count, [&](Index i) { own += partials[i]; });
  const double sum = sum_over<kThreads>(own);
  if (threadIdx.x == 0) *total += sum;
}

// A block takes a strip that is one cache line wide, and one of `parts` bands of its rows.
constexpr int kStripQuads = 8;
constexpr int kStripRows = kThreads / kStripQuads;

LOCKSTEP_KERNEL sum_strips(const ColumnSums op, Index rows, Index parts, float* sums) {
  const Index columns = std::ssize(op.sums);
  __shared__ Real of_rows[kStripRows][kStripQuads];
  const Index strips = ceil_div(quads_in(columns), kStripQuads);
  const int across = static_cast<int>(threadIdx.x % kStripQuads);
  const int down = static_cast<int>(threadIdx.x / kStripQuads);
  for_each_item<kThreads>(strips * parts, [&](Index tile) {
    const Quad at{(tile % strips * kStripQuads + across) * kLanes, columns};
    const Range band = piece_of({0, rows}, tile / strips, parts);
    Real sum = 0.0F;
    for (Index row = band.begin + down; row < band.end; row += kStripRows) {
      sum = sum + term(op, row, at);
    }
    of_rows[down][across] = sum;
    __syncthreads();
    if (down == 0) {
      for (int other = 1; other < kStripRows; ++other) sum = sum + of_rows[other][across];
      float* out = sums + tile / strips * columns;
      at.store(out, op.accumulate && parts == 1 ? at.load(out) + sum : sum);
    }
    __syncthreads();
  });
}

}  // namespace

void run_whole_rows(const Queue& queue, const Op& op) {
  std::visit([&](const auto& chosen) { launch_whole_rows(queue, chosen); }, op);
}

void run(const Queue& queue, const AddUp& op) {
  constexpr Index kThreadValues = 32;
  const Index blocks = blocks_for(ceil_div(std::ssize(op.values), kThreadValues));
  static_assert(kMostBlocks * sizeof(double) <= kPartialBytes);
  auto* partials = static_cast<double*>(queue.partials);
  launch(queue, "the sum kernel", add_up_blocks, blocks, op, partials);
  if (blocks > 1) launch(queue, "the sum kernel", add_up_partials, 1, partials, blocks, op.total);
}

void run(const Queue& queue, const ColumnSums& op) {
  constexpr Index kBandRows = 512;
  const Index columns = std::ssize(op.sums);
  const Index rows = std::ssize(op.matrix) / columns;
  const Index parts =
      std::max<Index>(1, std::min({rows / kBandRows, kBandRows, kPartialBytes / (4 * columns)}));
  const Floats sums =
      parts == 1 ? op.sums : Floats(static_cast<float*>(queue.partials), parts * columns);
  const Index tiles = ceil_div(quads_in(columns), kStripQuads) * parts;
  launch(queue, "the column sum kernel", sum_strips, blocks_for(tiles * kThreads), op, rows, parts,
         sums.data());
  if (parts > 1) run(queue, ColumnSums{sums, op.sums, op.accumulate});
}

}  // namespace lockstep::ops::cuda
