// Sums of arrays and of columns. They use no atomics, so the shape alone fixes their order.
#include "ops/cuda/variants.cuh"

namespace lockstep::ops::cuda {
namespace {

// A lone block adds its sum to the total. Otherwise each leaves a partial sum.
template <class Variant>
LOCKSTEP_KERNEL reduce_sum_blocks(ReduceSum op, double* partials) {
  Variant::fix_types(op);
  Reals<Variant::kCount> own = 0.0F;
  for_each_vector<Variant>({1, op.values.size()}, [&](Index /*row*/, auto at) {
    const auto value = at.inside(at.load(op.values.get<float>()));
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

LOCKSTEP_KERNEL reduce_sum_partials(const double* partials, Index count, double* total) {
  double own = 0;
  for_each_item(count, [&](Index i) { own += partials[i]; });
  const double sum = sum_over<kThreads>(own);
  if (threadIdx.x == 0) *total += sum;
}

LOCKSTEP_KERNEL sum_slices(const SumSlices op) {
  for_each_element<kHalfLanes>(op.out.extent(), [&](Index row, auto at) {
    Reals<kHalfLanes> sum = at.load(op.in, row);
    for (Index next = row + op.out.rows; next < op.in.rows; next += op.out.rows)
      sum = sum + at.load(op.in, next);
    at.store(op.out, row, sum);
  });
}

// A block takes a strip of columns, and one band of its rows. So many threads share each row.
constexpr int kStripThreads = 8;
constexpr int kStripRows = kThreads / kStripThreads;

// These ops may load just one vector of each row, so a thread takes two rows at once.
template <class Chosen>
constexpr int kRowsAtOnce =
    std::is_same_v<Chosen, BatchNormSums> || std::is_same_v<Chosen, SumBands> ? 2 : 1;

// Adds up what the block's threads hold for each column, first within warps.
template <int kCount, class At>
LOCKSTEP_LANES void store_strip(Reals<kCount> own, At at, float* totals, bool accumulate) {
  __shared__ Reals<kCount> of_warps[kWarps][kStripThreads];
#pragma unroll
  for (int distance = kStripThreads; distance < kWarp; distance *= 2)
    own = own + swap_lanes(own, distance);
  if (lane() < kStripThreads) of_warps[threadIdx.x / kWarp][lane()] = own;
  __syncthreads();
  if (threadIdx.x < kStripThreads && at.offset < at.end) {
#pragma unroll 1
    for (int warp = 1; warp < kWarps; ++warp) own = own + of_warps[warp][lane()];
    at.store(totals, accumulate ? at.load(totals) + own : own);
  }
  __syncthreads();  // The next call writes there again.
}

// `sums` has a row for each band.
template <class Chosen, class Variant>
LOCKSTEP_KERNEL sum_strips(Chosen op, const ColumnTotals sums, Index bands) {
  using Real = Reals<Variant::kCount>;
  constexpr int kStripColumns = kStripThreads * Variant::kCount;
  Variant::fix_types(op);
  // run_columns never sends this case. With its branch gone, both operands are loaded together.
  if constexpr (std::is_same_v<Chosen, EpilogueBackward>) {
    if (op.activation.kind == Activation::kIdentity) return;
  }
  const Index strips = ceil_div(sums.extent.columns, kStripColumns);
  for_own_item<kThreads>(strips * bands, [&](Index tile) {
    const Index band = tile / strips;
    const auto at =
        Variant::at(tile % strips * kStripColumns + threadIdx.x % kStripThreads * Variant::kWidth,
                    sums.extent.columns, kStripThreads * Variant::kWidth);
    const Range rows = piece_of({0, at.offset < at.end ? sums.extent.rows : 0}, band, bands);
    Real first = 0.0F;
    Real second = 0.0F;
#pragma unroll(kRowsAtOnce <Chosen>)
    for (Index row = rows.begin + threadIdx.x / kStripThreads; row < rows.end; row += kStripRows) {
      const auto next = MathOf<Variant::kCount>::terms_at(op, row, at);
      first = first + next.first;
      second = second + next.second;
    }
    store_strip(first, at, sums.first.get<float>(band), sums.accumulate);
    if (!sums.second.empty())
      store_strip(second, at, sums.second.get<float>(band), sums.accumulate);
  });
}

template <class Chosen>
void launch_strips(const Queue& queue, const Chosen& op, const ColumnTotals& sums, Index bands) {
  with_variant(op, sums.extent.columns, [&]<class Variant>(Variant /*variant*/) {
    const Index tiles = ceil_div(sums.extent.columns, kStripThreads * Variant::kCount) * bands;
    launch(queue, "the column sum kernel", sum_strips<Chosen, Variant>, tiles, op, sums, bands);
  });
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

void run(const Queue& queue, const ReduceSum& op) {
  constexpr Index kThreadValues = 32;
  const Index blocks = blocks_for(ceil_div(op.values.size(), kThreadValues));
  static_assert(kMostBlocks * sizeof(double) <= kPartialBytes);
  auto* partials = static_cast<double*>(queue.partials);
  with_variant(op, op.values.size(), [&]<class Variant>(Variant /*variant*/) {
    launch(queue, "the sum kernel", reduce_sum_blocks<Variant>, blocks, op, partials);
  });
  if (blocks > 1)
    launch(queue, "the sum kernel", reduce_sum_partials, 1, partials, blocks, op.total);
}

void run(const Queue& queue, const SumSlices& op) {
  launch(queue, "the slice sum kernel", sum_slices, grid_over<kHalfLanes>(op.out.extent()), op);
}

void run_columns(const Queue& queue, const Op& op) {
  // With no activation there is one operand, of which ColumnSums keeps more loads in flight.
  const auto* epilogue = std::get_if<EpilogueBackward>(&op);
  if (epilogue != nullptr && epilogue->activation.kind == Activation::kIdentity) {
    return launch_columns(queue, ColumnSums{epilogue->activation.gradient, epilogue->grad_bias,
                                            epilogue->accumulate});
  }
  std::visit([&](const auto& chosen) { launch_columns(queue, chosen); }, op);
}

}  // namespace lockstep::ops::cuda
