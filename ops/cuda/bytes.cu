// The ops that read or multiply bytes.
#include "ops/cuda/elements.cuh"

namespace lockstep::ops::cuda {
namespace {

// Models are quantized for CPUs. This gives their results, and is slower than fp32.
LOCKSTEP_KERNEL convolve_bytes(const Int8Convolve op) {
  for_each_item(op.out.size(), [&](Index index) { op.out.get<float>()[index] = op.at(index); });
}

LOCKSTEP_KERNEL scale_bytes(const ScaleBytes op) {
  for_each_element<kFloatLanes>({1, op.out.size()}, [&](Index /*row*/, auto at) {
    at.store(op.out.get<float>(),
             lanes<kFloatLanes>([&](int i) { return at.exists(i) ? op.at(at.offset + i) : 0.0F; }));
  });
}

}  // namespace

void run(const Queue& queue, const Int8Convolve& op) {
  launch(queue, "the int8 kernel", convolve_bytes, blocks_for(op.out.size()), op);
}

void run(const Queue& queue, const ScaleBytes& op) {
  launch(queue, "the scaling kernel", scale_bytes, grid_over<kFloatLanes>({1, op.out.size()}), op);
}

}  // namespace lockstep::ops::cuda
