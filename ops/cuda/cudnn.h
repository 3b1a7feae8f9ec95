#pragma once

#include <array>
#include <memory>

#include "ops/cuda/plan.h"

// cuDNN's graph API. A build links one of cudnn.cpp, no_cudnn.cpp and the simulator's stand-in.
namespace lockstep::ops::cuda {

constexpr Index kMostCudnnWorkspace = Index{512} << 20;

struct GraphTensor {
  DType type = DType::kFp32;
  std::array<Index, 4> sizes{};
  std::array<Index, 4> strides{};
};

// All that cuDNN is told about a graph.
struct GraphSpec {
  enum class Kind { kConvolution, kInputGradient, kWeightGradient, kAttention, kAttentionBackward };
  // The sizes are (samples or filters, channels, height, width). The kind says which is written.
  enum ConvolutionTensor { kImages, kFilters, kOutputs };
  // The sizes are (samples, heads, positions, head size). Only the backward pass has gradients.
  enum AttentionTensor {
    kQueries,
    kKeys,
    kValues,
    kOutput,
    kLogSumExp,
    kGradOutput,
    kGradQueries,
    kGradKeys,
    kGradValues,
  };
  static constexpr int kMostTensors = kGradValues + 1;

  Kind kind = Kind::kConvolution;
  std::array<GraphTensor, kMostTensors> tensors{};

  // For convolutions: {height, width}.
  std::array<Index, 2> pad_before{};
  std::array<Index, 2> pad_after{};
  std::array<Index, 2> stride{};
  bool tensor_cores = true;  // Tensor cores would round fp32 operands to TF32.

  // For attention.
  bool causal = false;
  float scale = 1;
  int window = 0;
};

// The addresses of a spec's tensors, aligned to 16 bytes. Unused ones are null.
using GraphPointers = std::array<const void*, GraphSpec::kMostTensors>;

// Each call throws NoPlan if cuDNN objects.
class Cudnn {
 public:
  class Graph {
   public:
    virtual ~Graph() = default;
    virtual Index workspace_bytes() const = 0;
    virtual void run(const Queue& queue, const GraphPointers& pointers, void* workspace) const = 0;
  };

  virtual ~Cudnn() = default;
  // Builds the graph with the first deterministic engine that cuDNN's heuristics offer.
  virtual std::unique_ptr<Graph> build(const GraphSpec& spec) = 0;
};

// These fail if the build or the node lacks cuDNN.
std::string cudnn_version();
std::unique_ptr<Cudnn> load_cudnn();

// Returns the bytes that the graph would need on the GPU that `properties` (cuDNN's JSON)
// describes. It takes no device, and throws NoPlan if cuDNN has no engine.
Index workspace_on(const GraphSpec& spec, int architecture, std::string_view properties);

}  // namespace lockstep::ops::cuda
