// Losses and sums. There are no atomics: every sum has an order that its shape decides.
#include <limits>

#include "ops/cuda/lanes.cuh"

namespace lockstep::ops::cuda {
namespace {

#include "ops/math/layers.inl"
#include "ops/math/losses.inl"

// A warp serves a row up to this width, and a block a wider one.
constexpr Index kWidestWarpRow = 1024;

template <int kTeam>
LOCKSTEP_KERNEL softmax_rows(const SoftmaxLoss op) {
  const Index columns = op.rows.columns;
  for_each_item<kTeam>(std::ssize(op.rows.losses), [&](Index row) {
    constexpr float kLowest = -std::numeric_limits<float>::infinity();
    const float* logits = op.rows.outputs.data() + row * columns;
    const Index label = op.labels[row];
    if (label == kNoLabel) {
      if (threadIdx.x % kTeam == 0) op.rows.losses[row] = op.rows.scores[row] = 0;
      if (op.rows.gradient.empty()) return;
      return for_team_quads<kTeam>(
          columns, [&](Quad at) { at.store(op.rows.gradient.data() + row * columns, 0.0F); });
    }
    const float of_label = logits[label];
    float largest = kLowest;
    for_team_quads<kTeam>(columns, [&](Quad at) {
      const Real own = at.inside(at.load(logits), kLowest);
      largest = fmaxf(fmaxf(largest, fmaxf(own.v[0], own.v[1])), fmaxf(own.v[2], own.v[3]));
    });
    largest = largest_over<kTeam>(largest);

    Real totals = 0.0F;
    int beaten = of_label < largest ? 1 : 0;
    for_team_quads<kTeam>(columns, [&](Quad at) {
      const Real own = at.load(logits);
      totals = totals + at.inside(exp(own - largest));
#pragma unroll
      for (int i = 0; i < kLanes; ++i) beaten |= at.offset + i < label && own.v[i] == largest;
    });
    const float total = sum_over<kTeam>(sum_of_lanes(totals));
    beaten = largest_over<kTeam>(beaten);
    if (threadIdx.x % kTeam == 0) {
      op.rows.losses[row] = logf(total) + (largest - of_label);
      op.rows.scores[row] = beaten != 0 ? 0 : 1;
    }
    if (op.rows.gradient.empty()) return;
    const float scale = op.rows.gradient_scale;
    for_team_quads<kTeam>(columns, [&](Quad at) {
      const Real wanted = four([&](int i) { return at.offset + i == label ? scale : 0.0F; });
      at.store(op.rows.gradient.data() + row * columns,
               exp(at.load(logits) - largest) * (scale / total) - wanted);
    });
  });
}

template <int kTeam>
LOCKSTEP_KERNEL distance_rows(const DistanceLoss op) {
  for_each_item<kTeam>(std::ssize(op.rows.losses), [&](Index row) {
    Real losses = 0.0F;
    Real scores = 0.0F;
    for_team_quads<kTeam>(op.rows.columns, [&](Quad at) {
      const DistanceTerms terms = apply(op, row, at);
      losses = losses + at.inside(terms.loss);
      scores = scores + at.inside(terms.score);
    });
    const float loss = sum_over<kTeam>(sum_of_lanes(losses));
    const float score = sum_over<kTeam>(sum_of_lanes(scores));
    if (threadIdx.x % kTeam != 0) return;
    op.rows.losses[row] = loss / static_cast<float>(op.rows.columns);
    op.rows.scores[row] = score / static_cast<float>(op.rows.columns);
  });
}

template <class Loss>
void launch_loss(const Queue& queue, void (*by_warp)(Loss), void (*by_block)(Loss),
                 const Loss& op) {
  const bool wide = op.rows.columns > kWidestWarpRow;
  launch(queue, "the loss kernel", wide ? by_block : by_warp,
         blocks_for(std::ssize(op.rows.losses) * (wide ? kThreads : kWarp)), op);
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

LOCKSTEP_KERNEL sum_strips(const float* matrix, Index rows, Index columns, Index parts, float* sums,
                           bool accumulate) {
  __shared__ Real of_rows[kStripRows][kStripQuads];
  const Index strips = ceil_div(quads_in(columns), kStripQuads);
  const int across = static_cast<int>(threadIdx.x % kStripQuads);
  const int down = static_cast<int>(threadIdx.x / kStripQuads);
  for_each_item<kThreads>(strips * parts, [&](Index tile) {
    const Quad at{(tile % strips * kStripQuads + across) * kLanes, columns};
    const Range band = piece_of({0, rows}, tile / strips, parts);
    Real sum = 0.0F;
    for (Index row = band.begin + down; row < band.end; row += kStripRows) {
      sum = sum + at.load(matrix + row * columns);
    }
    of_rows[down][across] = sum;
    __syncthreads();
    if (down == 0) {
      for (int other = 1; other < kStripRows; ++other) sum = sum + of_rows[other][across];
      float* out = sums + tile / strips * columns;
      at.store(out, accumulate ? at.load(out) + sum : sum);
    }
    __syncthreads();
  });
}

}  // namespace

void run(const Queue& queue, const SoftmaxLoss& op) {
  launch_loss(queue, softmax_rows<kWarp>, softmax_rows<kThreads>, op);
}

void run(const Queue& queue, const DistanceLoss& op) {
  launch_loss(queue, distance_rows<kWarp>, distance_rows<kThreads>, op);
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
  const auto sum = [&](const float* matrix, Index rows, Index parts, float* sums, bool accumulate) {
    const Index tiles = ceil_div(quads_in(columns), kStripQuads) * parts;
    launch(queue, "the column sum kernel", sum_strips, blocks_for(tiles * kThreads), matrix, rows,
           columns, parts, sums, accumulate);
  };
  const Index rows = std::ssize(op.matrix) / columns;
  const Index parts = std::min({rows / kBandRows, kBandRows, kPartialBytes / (4 * columns)});
  if (parts <= 1) return sum(op.matrix.data(), rows, 1, op.sums.data(), op.accumulate);
  auto* partials = static_cast<float*>(queue.partials);
  sum(op.matrix.data(), rows, parts, partials, false);
  sum(partials, parts, 1, op.sums.data(), op.accumulate);
}

}  // namespace lockstep::ops::cuda
