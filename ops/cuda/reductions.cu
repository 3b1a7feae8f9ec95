// Sums, and the ops that need them over whole rows. There are no atomics: every sum has an order
// that its shape decides.

#include "ops/cuda/lanes.cuh"

namespace lockstep::ops::cuda {
namespace {

#include "ops/math/all.inl"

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
  for_each_quad(op.values.size(), [&](Quad at) {
    const Real value = at.load(op.values.get<float>());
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

// `sums` has a row for each band.
template <class Chosen>
LOCKSTEP_KERNEL sum_strips(const Chosen op, const ColumnTotals sums, Index parts) {
  __shared__ Real of_rows[2][kStripRows][kStripQuads];
  const Index strips = ceil_div(quads_in(sums.extent.columns), kStripQuads);
  const int across = static_cast<int>(threadIdx.x % kStripQuads);
  const int down = static_cast<int>(threadIdx.x / kStripQuads);
  for_each_item<kThreads>(strips * parts, [&](Index tile) {
    const Quad at{(tile % strips * kStripQuads + across) * kLanes, sums.extent.columns};
    const Range band = piece_of({0, sums.extent.rows}, tile / strips, parts);
    Terms own{0.0F};
    for (Index row = band.begin + down; row < band.end; row += kStripRows) {
      const Terms next = terms(op, row, at);
      own = {own.first + next.first, own.second + next.second};
    }
    of_rows[0][down][across] = own.first;
    of_rows[1][down][across] = own.second;
    __syncthreads();
    const Tensor out = down == 0 ? sums.first : sums.second;
    if (down < 2 && !out.empty()) {
      Real sum = of_rows[down][0][across];
      for (int other = 1; other < kStripRows; ++other) sum = sum + of_rows[down][other][across];
      float* totals = out.get<float>(tile / strips);
      at.store(totals, sums.accumulate ? at.load(totals) + sum : sum);
    }
    __syncthreads();
  });
}

template <class Chosen>
void launch_columns(const Queue& queue, const Chosen& op) {
  if constexpr (ColumnOp<Chosen>) {
    constexpr Index kBandRows = 512;
    const ColumnTotals totals = op.totals();
    const Index columns = totals.extent.columns;
    const Index parts = std::max<Index>(
        1, std::min({totals.extent.rows / kBandRows, kBandRows, kPartialBytes / (8 * columns)}));
    const auto launch_bands = [&](const ColumnTotals& sums) {
      const Index tiles = ceil_div(quads_in(columns), kStripQuads) * parts;
      launch(queue, "the column sum kernel", sum_strips<Chosen>, blocks_for(tiles * kThreads), op,
             sums, parts);
    };
    if (parts == 1) return launch_bands(totals);
    const Tensor partials(static_cast<std::byte*>(queue.partials), DType::kFp32, 2 * parts,
                          columns);
    const Tensor firsts = partials.row_range({0, parts});
    const Tensor seconds =
        totals.second.empty() ? Tensor() : partials.row_range({parts, 2 * parts});
    launch_bands({totals.extent, firsts, seconds});
    run(queue, ColumnSums{firsts, totals.first, totals.accumulate});
    if (!seconds.empty()) run(queue, ColumnSums{seconds, totals.second, totals.accumulate});
  }
}

}  // namespace

void run_whole_rows(const Queue& queue, const Op& op) {
  std::visit([&](const auto& chosen) { launch_whole_rows(queue, chosen); }, op);
}

void run(const Queue& queue, const AddUp& op) {
  constexpr Index kThreadValues = 32;
  const Index blocks = blocks_for(ceil_div(op.values.size(), kThreadValues));
  static_assert(kMostBlocks * sizeof(double) <= kPartialBytes);
  auto* partials = static_cast<double*>(queue.partials);
  launch(queue, "the sum kernel", add_up_blocks, blocks, op, partials);
  if (blocks > 1) launch(queue, "the sum kernel", add_up_partials, 1, partials, blocks, op.total);
}

void run_columns(const Queue& queue, const Op& op) {
  std::visit([&](const auto& chosen) { launch_columns(queue, chosen); }, op);
}

}  // namespace lockstep::ops::cuda
