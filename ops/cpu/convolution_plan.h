#pragma once

#include <array>
#include <optional>

#include "ops/cpu/onednn.h"
#include "ops/cpu/scratch.h"
#include "ops/image_ops.h"

namespace lockstep::ops::cpu {

// One of oneDNN's convolutions, for a tile of a few samples on one thread. Where oneDNN prefers
// other layouts than ours, a tile goes there and back in the cache.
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

  // It belongs to the calling thread.
  static const ConvolutionPlan& of(const Key& key);
  explicit ConvolutionPlan(const Key& key);

  Index packed_bytes() const { return static_cast<Index>(kernel_.layout(kWeights).get_size()); }
  void pack_weights(const ConstTensor& weights, std::byte* packed) const;

  // The array that is the result is not read. Weights that are read must be packed.
  void run(const void* images, const void* weights, const void* outputs, void* result) const;

 private:
  enum Array { kImages, kWeights, kOutputs };

  Array result_;
  onednn::Kernel kernel_;
  // From our layout to oneDNN's, or for the result back. None where they are the same.
  std::array<std::optional<onednn::Kernel>, 3> reorders_;
};

}  // namespace lockstep::ops::cpu
