// Row ops and optimizer updates. A thread serves four places, however long the rows are.
#include "ops/cuda/lanes.cuh"

namespace lockstep::ops::cuda {
namespace {

#include "ops/math/all.inl"

template <class Body>
LOCKSTEP_LANES void for_each_place(Extent extent, const Body& body) {
  const Index across = quads_in(extent.columns);
  for_each_item(extent.rows * across, [&](Index quad) {
    const Index row = quad / across;
    body(row, Quad{(quad - row * across) * kLanes, extent.columns});
  });
}

Index grid_over(Extent extent) { return blocks_for(extent.rows * quads_in(extent.columns)); }

template <class Chosen>
LOCKSTEP_KERNEL apply_to_rows(const Chosen op, Extent extent) {
  for_each_place(extent, [&](Index row, Quad at) { apply(op, place_of(op, row), at); });
}

template <class Rule>
LOCKSTEP_KERNEL update_values(const Rule op, Extent extent) {
  const GradientFactors factors = factors_of(op);
  for_each_place(extent, [&](Index row, Quad at) { update(op, factors, row, extent.columns, at); });
}

// Models are quantized for CPUs. This gives their results, and is slower than fp32.
LOCKSTEP_KERNEL convolve_bytes(const Int8Convolve op) {
  for_each_item(op.out.size(), [&](Index place) { op.out.get<float>()[place] = op.at(place); });
}

template <class Rule>
void launch_update(const Queue& queue, const Rule& op) {
  const Extent extent{op.rows(), op.gradient.size() / op.rows()};
  launch(queue, "the update kernel", update_values<Rule>, grid_over(extent), op, extent);
}

template <class Chosen>
void launch_rows(const Queue& queue, const Chosen& op) {
  if constexpr (RowOp<Chosen>)
    launch(queue, "a row kernel", apply_to_rows<Chosen>, grid_over(op.extent()), op, op.extent());
}

}  // namespace

void run_rows(const Queue& queue, const Op& op) {
  std::visit([&](const auto& chosen) { launch_rows(queue, chosen); }, op);
}

void run(const Queue& queue, const Update& op) { launch_update(queue, op); }
void run(const Queue& queue, const Ballot& op) { launch_update(queue, op); }

void run(const Queue& queue, const Int8Convolve& op) {
  launch(queue, "the int8 kernel", convolve_bytes, blocks_for(op.out.size()), op);
}

}  // namespace lockstep::ops::cuda
