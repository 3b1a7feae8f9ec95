#pragma once

#include <array>
#include <optional>

#include "ops/cpu/onednn.h"
#include "ops/cpu/scratch.h"
#include "ops/image_ops.h"

namespace lockstep::ops::cpu {

// A oneDNN convolution for a tile of a few samples on one thread. If oneDNN prefers another layout
// than NHWC, the tile is reordered to it and back while it is in the cache.
class ConvolutionPlan {
 public:
  struct Key {
    Convolve::Kind kind;
    Window window;
    Index filters;
    Index samples;
    DType operands;
    DType result;

    auto operator<=>(const Key&) const = default;
  };

  // Returns a plan from the calling thread's cache.
  static const ConvolutionPlan& of(const Key& key);
  explicit ConvolutionPlan(const Key& key);

  Index packed_bytes() const { return static_cast<Index>(kernel_.layout(kWeights).get_size()); }
  void pack_weights(const ConstTensor& weights, std::byte* packed) const;

  // The argument that `result` stands for is ignored. Input weights must be packed.
  void run(const void* images, const void* weights, const void* outputs, void* result) const;

 private:
  enum Array { kImages, kWeights, kOutputs };

  Array result_;
  onednn::Kernel kernel_;
  // Inputs go to oneDNN's layout, and the result back to ours. Empty where the layouts agree.
  std::array<std::optional<onednn::Kernel>, 3> reorders_;
};

}  // namespace lockstep::ops::cpu
