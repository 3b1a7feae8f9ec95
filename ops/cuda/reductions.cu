// Sums of arrays and of columns. They use no atomics, so the shape alone fixes their order.
#include "ops/cuda/elements.cuh"

namespace lockstep::ops::cuda {
namespace {

using Real = Reals<kHalfLanes>;
using Word = Words<kHalfLanes>;
#include "ops/math/all.inl"

// A lone block adds its sum to the total. Otherwise each leaves a partial sum.
LOCKSTEP_KERNEL add_up_blocks(const AddUp op, double* partials) {
  Reals<kFloatLanes> own = 0.0F;
  for_each_element<kFloatLanes>({1, op.values.size()}, [&](Index /*row*/, auto at) {
    const Reals<kFloatLanes> value = at.load(op.values.get<float>());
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

// A block takes a strip that is one cache line of 16-bit values wide, and one band of its rows.
constexpr int kStripThreads = 8;
constexpr int kStripColumns = kStripThreads * kHalfLanes;
constexpr int kStripRows = kThreads / kStripThreads;

template <class At>
LOCKSTEP_LANES Terms terms(const SumBands& op, Index row, At at) {
  return {at.load(op.firsts, row), op.seconds.empty() ? Real(0.0F) : at.load(op.seconds, row)};
}

// Adds up what the block's threads hold for each column, first within warps.
LOCKSTEP_LANES void store_strip(Real own, Elements<kHalfLanes> at, float* totals, bool accumulate) {
  __shared__ Real of_warps[kWarps][kStripThreads];
#pragma unroll
  for (int distance = kStripThreads; distance < kWarp; distance *= 2)
    own = own + swap_lanes(own, distance);
  if (lane() < kStripThreads) of_warps[threadIdx.x / kWarp][lane()] = own;
  __syncthreads();
  if (threadIdx.x < kStripThreads) {
    for (int warp = 1; warp < kWarps; ++warp) own = own + of_warps[warp][lane()];
    at.store(totals, accumulate ? at.load(totals) + own : own);
  }
  __syncthreads();  // The next call writes there again.
}

// `sums` has a row for each band.
template <class Chosen>
LOCKSTEP_KERNEL sum_strips(const Chosen op, const ColumnTotals sums, Index bands) {
  const Index strips = ceil_div(sums.extent.columns, kStripColumns);
  for_each_item<kThreads>(strips * bands, [&](Index tile) {
    const Index band = tile / strips;
    const Elements<kHalfLanes> at{
        tile % strips * kStripColumns + threadIdx.x % kStripThreads * kHalfLanes,
        sums.extent.columns};
    const Range rows = piece_of({0, sums.extent.rows}, band, bands);
    Terms own{0.0F};
    for (Index row = rows.begin + threadIdx.x / kStripThreads; row < rows.end; row += kStripRows) {
      const Terms next = terms(op, row, at);
      own = {own.first + next.first, own.second + next.second};
    }
    store_strip(own.first, at, sums.first.get<float>(band), sums.accumulate);
    if (!sums.second.empty())
      store_strip(own.second, at, sums.second.get<float>(band), sums.accumulate);
  });
}

template <class Chosen>
void launch_strips(const Queue& queue, const Chosen& op, const ColumnTotals& sums, Index bands) {
  const Index tiles = ceil_div(sums.extent.columns, kStripColumns) * bands;
  launch(queue, "the column sum kernel", sum_strips<Chosen>, blocks_for(tiles * kThreads), op, sums,
         bands);
}

// A tall matrix is cut into bands, and a second launch adds up their sums.
template <class Chosen>
void launch_columns(const Queue& queue, const Chosen& op) {
  if constexpr (ColumnOp<Chosen>) {
    constexpr Index kBandRows = 256;
    constexpr Index kMostBands = 1024;
    const ColumnTotals totals = op.totals();
    const Index columns = totals.extent.columns;
    const Index bands =
        std::min({totals.extent.rows / kBandRows, kMostBands, kPartialBytes / (8 * columns)});
    if (bands < 2) return launch_strips(queue, op, totals, 1);
    const Tensor partials(static_cast<std::byte*>(queue.partials), DType::kFp32, 2 * bands,
                          columns);
    const Tensor firsts = partials.row_range({0, bands});
    const Tensor seconds =
        totals.second.empty() ? Tensor() : partials.row_range({bands, 2 * bands});
    launch_strips(queue, op, {totals.extent, firsts, seconds}, bands);
    launch_strips(queue, SumBands{firsts, seconds},
                  {firsts.extent(), totals.first, totals.second, totals.accumulate}, 1);
  }
}

}  // namespace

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
