// Stands in for ops/cuda/cudnn.cpp. It computes by the textbook, from nothing but the sizes,
// strides and types that cuDNN would be told.
#include "ops/cuda/cudnn.h"

#include <cmath>
#include <fstream>
#include <numeric>

#include "tests/support/simulated_gpu/matrices.h"

namespace simulated {
namespace {

using lockstep::DType;
using lockstep::Index;
using lockstep::ops::cuda::Cudnn;
using lockstep::ops::cuda::GraphPointers;
using lockstep::ops::cuda::GraphSpec;
using lockstep::ops::cuda::GraphTensor;
using Kind = GraphSpec::Kind;

template <class Visit>
void for_each_index(const std::array<Index, 4>& sizes, const Visit& visit) {
  for (Index i = 0; i < sizes[0] * sizes[1] * sizes[2] * sizes[3]; ++i) {
    visit(i / sizes[3] / sizes[2] / sizes[1], i / sizes[3] / sizes[2] % sizes[1],
          i / sizes[3] % sizes[2], i % sizes[3]);
  }
}

// A tensor's values on the host.
struct Dense {
  float& operator()(Index a, Index b, Index c, Index d) {
    return values[((a * sizes[1] + b) * sizes[2] + c) * sizes[3] + d];
  }

  std::array<Index, 4> sizes;
  std::vector<float> values;
};

using Tensors = std::array<Dense, GraphSpec::kMostTensors>;

Index size_of(const GraphTensor& tensor) {
  return std::accumulate(tensor.sizes.begin(), tensor.sizes.end(), Index{1}, std::multiplies<>());
}

bool is_written(Kind kind, int place) {
  switch (kind) {
    case Kind::kConvolution: return place == GraphSpec::kOutputs;
    case Kind::kInputGradient: return place == GraphSpec::kImages;
    case Kind::kWeightGradient: return place == GraphSpec::kFilters;
    case Kind::kAttention: return place >= GraphSpec::kOutput;
    case Kind::kAttentionBackward: return place >= GraphSpec::kGradQueries;
  }
  return false;
}

void convolve(const GraphSpec& spec, Tensors& all) {
  Dense& images = all[GraphSpec::kImages];
  Dense& filters = all[GraphSpec::kFilters];
  Dense& outputs = all[GraphSpec::kOutputs];
  for_each_index(outputs.sizes, [&](Index sample, Index filter, Index out_y, Index out_x) {
    float& output = outputs(sample, filter, out_y, out_x);
    for (Index down = 0; down < filters.sizes[2]; ++down) {
      for (Index across = 0; across < filters.sizes[3]; ++across) {
        const Index y = out_y * spec.stride[0] - spec.pad_before[0] + down;
        const Index x = out_x * spec.stride[1] - spec.pad_before[1] + across;
        if (y < 0 || y >= images.sizes[2] || x < 0 || x >= images.sizes[3]) continue;
        for (Index channel = 0; channel < images.sizes[1]; ++channel) {
          float& image = images(sample, channel, y, x);
          float& weight = filters(filter, channel, down, across);
          if (spec.kind == Kind::kConvolution) output += image * weight;
          if (spec.kind == Kind::kInputGradient) image += output * weight;
          if (spec.kind == Kind::kWeightGradient) weight += output * image;
        }
      }
    }
  });
}

void attend(const GraphSpec& spec, Tensors& all) {
  const Index size = all[GraphSpec::kQueries].sizes[3];
  const Index group = all[GraphSpec::kQueries].sizes[1] / all[GraphSpec::kKeys].sizes[1];
  const auto dot = [&](const float* a, const float* b) {
    return std::inner_product(a, a + size, b, 0.0F);
  };
  const auto add = [&](float* to, float factor, const float* from) {
    for (Index i = 0; i < size; ++i) to[i] += factor * from[i];
  };
  for_each_index(
      all[GraphSpec::kLogSumExp].sizes, [&](Index sample, Index head, Index query, Index /*zero*/) {
        const auto own = [&](int place) { return &all[place](sample, head, query, 0); };
        const auto of_key = [&](int place, Index key) {
          return &all[place](sample, head / group, key, 0);
        };
        std::vector<double> scores(spec.causal ? query + 1 : all[GraphSpec::kKeys].sizes[2]);
        for (Index key = 0; key < std::ssize(scores); ++key)
          scores[key] = spec.scale * dot(own(GraphSpec::kQueries), of_key(GraphSpec::kKeys, key));
        for (Index key = 0; spec.window > 0 && key <= query - spec.window; ++key)
          scores[key] = -std::numeric_limits<double>::infinity();
        float& log_sum_exp = *own(GraphSpec::kLogSumExp);
        if (spec.kind == Kind::kAttention) {
          double total = 0;
          for (const double score : scores) total += std::exp(score);
          log_sum_exp = static_cast<float>(std::log(total));
        }
        for (Index key = 0; key < std::ssize(scores); ++key) {
          const auto weight = static_cast<float>(std::exp(scores[key] - log_sum_exp));
          if (spec.kind == Kind::kAttention) {
            add(own(GraphSpec::kOutput), weight, of_key(GraphSpec::kValues, key));
            continue;
          }
          const float* grad_output = own(GraphSpec::kGradOutput);
          const float grad_score = spec.scale * weight *
                                   (dot(grad_output, of_key(GraphSpec::kValues, key)) -
                                    dot(grad_output, own(GraphSpec::kOutput)));
          add(of_key(GraphSpec::kGradValues, key), weight, grad_output);
          add(own(GraphSpec::kGradQueries), grad_score, of_key(GraphSpec::kKeys, key));
          add(of_key(GraphSpec::kGradKeys, key), grad_score, own(GraphSpec::kQueries));
        }
      });
}

class SimulatedGraph : public Cudnn::Graph {
 public:
  explicit SimulatedGraph(const GraphSpec& spec) : spec_(spec) {
    if (is_named_by("SIMULATED_MISSING", name()))
      throw lockstep::ops::cuda::NoPlan("cuDNN has no engine.");
    if (spec.kind == Kind::kAttentionBackward) {
      const GraphTensor& stats = spec.tensors[GraphSpec::kLogSumExp];
      require(stats.strides[0] == stats.sizes[1] * stats.sizes[2],
              "cuDNN got statistics that are not packed");
    }
    if (spec.kind >= Kind::kAttention) return;
    const auto& all = spec.tensors;
    for (int side = 0; side < 2; ++side) {
      const Index padded =
          all[GraphSpec::kImages].sizes[2 + side] + spec.pad_before[side] + spec.pad_after[side];
      require((padded - all[GraphSpec::kFilters].sizes[2 + side]) / spec.stride[side] + 1 ==
                  all[GraphSpec::kOutputs].sizes[2 + side],
              "cuDNN got a convolution whose sizes do not fit");
    }
  }

  Index workspace_bytes() const override {
    constexpr Index kHungrySample = Index{200} << 20;
    const bool is_hungry = is_named_by("SIMULATED_HUNGRY", name());
    return is_hungry ? kHungrySample * spec_.tensors[0].sizes[0] : used_workspace();
  }

  void run(const lockstep::ops::cuda::Queue& queue, const GraphPointers& pointers,
           void* workspace) const override {
    // That pass takes three kernels.
    Launch launch{"cuDNN " + name(), 2.0 * static_cast<double>(used_workspace()),
                  spec_.kind == Kind::kAttentionBackward ? 3 : 1};
    launch.workspace = workspace_bytes();
    for (int place = 0; place < GraphSpec::kMostTensors; ++place) {
      const GraphTensor& tensor = spec_.tensors[place];
      require((size_of(tensor) > 0) == (pointers[place] != nullptr),
              "cuDNN got other tensors than its graph has");
      require(reinterpret_cast<std::uintptr_t>(pointers[place]) % 16 == 0,
              "cuDNN got a misaligned tensor");
      const Index width = element_bytes(tensor.type);
      launch.bytes += static_cast<double>(size_of(tensor) * width);
      if (spec_.kind < Kind::kAttention) launch.is_aligned &= tensor.sizes[1] * width % 16 == 0;
    }
    enqueue(queue.stream, launch, [=, copy = *this] {
      if (workspace != nullptr && copy.used_workspace() > 0)
        touch(workspace, copy.used_workspace(), Use::kWrite);
      copy.work_out(pointers);
    });
  }

 private:
  // What cuDNN 9.19 asks for on an H100; the test cudnn_plans compares the two. To be
  // deterministic, the backward pass writes out the gradient of the scores, in whole tiles.
  Index used_workspace() const {
    constexpr Index kFixedBytes = 256;
    if (spec_.kind < Kind::kAttention) return 0;
    if (spec_.kind == Kind::kAttention) return kFixedBytes;
    const auto [samples, heads, positions, size] = spec_.tensors[GraphSpec::kQueries].sizes;
    const Index scores = lockstep::round_up(positions, 64) * lockstep::round_up(positions, 128);
    // Shared keys and values get a gradient from each query head, before those are added up.
    const bool is_grouped = heads > spec_.tensors[GraphSpec::kKeys].sizes[1];
    return kFixedBytes +
           samples * heads * (2 * scores + 4 * positions * (is_grouped ? size + 1 : 1));
  }

  std::string name() const {
    constexpr std::array kNames{"convolution", "convolution to input", "convolution to weights",
                                "attention", "attention backward"};
    return kNames[static_cast<int>(spec_.kind)];
  }

  // Calls visit(element on the device, its value on the host).
  template <class Visit>
  void for_each_element(int place, const GraphPointers& pointers, Dense& dense, Use use,
                        const Visit& visit) const {
    const GraphTensor& tensor = spec_.tensors[place];
    const std::array<Index, 4>& strides = tensor.strides;
    for_each_index(tensor.sizes, [&](Index a, Index b, Index c, Index d) {
      const Index offset = a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
      auto* address = static_cast<std::byte*>(const_cast<void*>(pointers[place])) +
                      offset * element_bytes(tensor.type);
      touch(address, element_bytes(tensor.type), use);
      visit(lockstep::Tensor(address, tensor.type, 1, 1), dense(a, b, c, d));
    });
  }

  void work_out(const GraphPointers& pointers) const {
    const bool tf32 = spec_.tensor_cores && spec_.tensors[0].type == DType::kFp32;
    Tensors all;
    for (int place = 0; place < GraphSpec::kMostTensors; ++place) {
      all[place] = {spec_.tensors[place].sizes, std::vector<float>(size_of(spec_.tensors[place]))};
      if (is_written(spec_.kind, place)) continue;
      for_each_element(place, pointers, all[place], Use::kRead,
                       [&](const lockstep::Tensor& element, float& value) {
                         value = tf32 ? to_tf32(element.read(0, 0)) : element.read(0, 0);
                       });
    }
    spec_.kind < Kind::kAttention ? convolve(spec_, all) : attend(spec_, all);
    for (int place = 0; place < GraphSpec::kMostTensors; ++place) {
      if (!is_written(spec_.kind, place) || all[place].values.empty()) continue;
      all[place].values.back() = spoiled(name(), all[place].values.back());
      for_each_element(
          place, pointers, all[place], Use::kWrite,
          [](const lockstep::Tensor& element, float value) { element.write(0, 0, value); });
    }
  }

  GraphSpec spec_;
};

class SimulatedCudnn : public Cudnn {
 public:
  std::unique_ptr<Graph> build(const GraphSpec& spec) override {
    auto graph = std::make_unique<SimulatedGraph>(spec);
    if (const char* path = std::getenv("SIMULATED_GRAPHS")) {
      const Index bytes = graph->workspace_bytes();
      std::ofstream(path, std::ios::app | std::ios::binary)
          .write(reinterpret_cast<const char*>(&spec), sizeof(spec))
          .write(reinterpret_cast<const char*>(&bytes), sizeof(bytes));
    }
    return graph;
  }
};

}  // namespace
}  // namespace simulated

std::string lockstep::ops::cuda::cudnn_version() {
  if (simulated::is_named_by("SIMULATED_MISSING", "libcudnn")) fail("cannot load libcudnn.so.");
  return "cuDNN 0.0.0";
}

std::unique_ptr<lockstep::ops::cuda::Cudnn> lockstep::ops::cuda::load_cudnn() {
  cudnn_version();
  return std::make_unique<simulated::SimulatedCudnn>();
}
