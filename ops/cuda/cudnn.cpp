// The only file that includes NVIDIA's cuDNN frontend, which takes a minute to compile.
#include "ops/cuda/cudnn.h"

#include <cudnn_frontend.h>

#include "ops/base/shared_library.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace lockstep::ops::cuda {
namespace {

namespace fe = cudnn_frontend;
using Kind = GraphSpec::Kind;
using FrontendTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// Those that the graph API uses, each after those that it needs.
std::vector<std::string> cudnn_sublibraries() {
  std::vector<std::string> names;
  for (const char* part : {"graph", "ops", "engines_precompiled", "engines_runtime_compiled",
                           "engines_tensor_ir", "heuristic"})
    names.push_back(fmt::format("libcudnn_{}.so.{}", part, CUDNN_MAJOR));
  return names;
}

struct CudnnLibrary {
  CudnnLibrary() { fe::cudnn_dlhandle = file.handle(); }

  // The frontend loads this by name, and finds it once it is loaded.
  SharedLibrary runtime{fmt::format("libcudart.so.{}", CUDART_VERSION / 1000),
                        LOCKSTEP_CUDA_LIBRARIES};
  SharedLibrary file{fmt::format("libcudnn.so.{}", CUDNN_MAJOR), LOCKSTEP_CUDNN_LIBRARIES,
                     "CUDNN_HOME", cudnn_sublibraries()};
  LOCKSTEP_IMPORT(file, cudnnCreate);
  LOCKSTEP_IMPORT(file, cudnnDestroy);
  LOCKSTEP_IMPORT(file, cudnnGetErrorString);
  LOCKSTEP_IMPORT(file, cudnnGetVersion);
  LOCKSTEP_IMPORT(file, cudnnSetStream);
  cudnnHandle_t handle = nullptr;

  void check(cudnnStatus_t status, const char* call) const {
    if (status != CUDNN_STATUS_SUCCESS)
      throw NoPlan(fmt::format("{} failed: {}.", call, cudnnGetErrorString(status)));
  }
};

// The frontend reports some faults by a status and others by an exception, and at great length.
template <class Call>
void ask(const Call& call) {
  constexpr size_t kLongest = 200;
  std::string objection;
  try {
    fe::error_t status = call();
    if (status.is_good()) return;
    objection = status.get_message();
  } catch (const std::exception& error) {
    objection = error.what();
  }
  throw NoPlan(fmt::format("cuDNN says \"{}\".",
                           objection.substr(0, std::min(objection.find('\n'), kLongest))));
}

fe::DataType_t frontend_type(DType type) {
  return type == DType::kBf16   ? fe::DataType_t::BFLOAT16
         : type == DType::kFp16 ? fe::DataType_t::HALF
                                : fe::DataType_t::FLOAT;
}

template <size_t kSize>
std::vector<std::int64_t> listed(const std::array<Index, kSize>& values) {
  return {values.begin(), values.end()};
}

// Turns a spec into the frontend's graph. A tensor's id is its index in the spec, plus one.
class GraphWriter {
 public:
  GraphWriter(const GraphSpec& spec, fe::graph::Graph& graph) : spec_(spec), graph_(graph) {}

  fe::error_t write() {
    graph_.set_io_data_type(frontend_type(spec_.tensors[0].type))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    using enum GraphSpec::ConvolutionTensor;
    switch (spec_.kind) {
      case Kind::kConvolution:
        output(kOutputs, graph_.conv_fprop(input(kImages), input(kFilters),
                                           window<fe::graph::Conv_fprop_attributes>()));
        break;
      case Kind::kInputGradient:
        output(kImages, graph_.conv_dgrad(input(kOutputs), input(kFilters),
                                          window<fe::graph::Conv_dgrad_attributes>()));
        break;
      case Kind::kWeightGradient:
        output(kFilters, graph_.conv_wgrad(input(kOutputs), input(kImages),
                                           window<fe::graph::Conv_wgrad_attributes>()));
        break;
      case Kind::kAttention: attend(); break;
      case Kind::kAttentionBackward: attend_backward(); break;
    }
    return graph_.validate();
  }

 private:
  void describe(int index, fe::graph::Tensor_attributes& tensor) const {
    const GraphTensor& own = spec_.tensors.at(index);
    tensor.set_uid(index + 1)
        .set_dim(listed(own.sizes))
        .set_stride(listed(own.strides))
        .set_data_type(frontend_type(own.type));
  }
  FrontendTensor input(int index) {
    fe::graph::Tensor_attributes tensor;
    describe(index, tensor);
    return graph_.tensor(tensor);
  }
  void output(int index, const FrontendTensor& tensor) const {
    describe(index, tensor->set_output(true));
  }

  template <class Attributes>
  Attributes window() const {
    return Attributes()
        .set_pre_padding(listed(spec_.pad_before))
        .set_post_padding(listed(spec_.pad_after))
        .set_stride(listed(spec_.stride))
        .set_dilation({1, 1});
  }

  template <class Attributes>
  Attributes masked(Attributes attributes) const {
    attributes.set_causal_mask(spec_.causal).set_attn_scale(spec_.scale);
    if (spec_.window > 0) attributes.set_diagonal_band_left_bound(spec_.window);
    return attributes;
  }

  void attend() {
    const auto [out, log_sum_exp] =
        graph_.sdpa(input(GraphSpec::kQueries), input(GraphSpec::kKeys), input(GraphSpec::kValues),
                    masked(fe::graph::SDPA_attributes()).set_generate_stats(true));
    output(GraphSpec::kOutput, out);
    output(GraphSpec::kLogSumExp, log_sum_exp);
  }

  void attend_backward() {
    const auto [queries, keys, values] = graph_.sdpa_backward(
        input(GraphSpec::kQueries), input(GraphSpec::kKeys), input(GraphSpec::kValues),
        input(GraphSpec::kOutput), input(GraphSpec::kGradOutput), input(GraphSpec::kLogSumExp),
        masked(fe::graph::SDPA_backward_attributes()).set_deterministic_algorithm(true));
    output(GraphSpec::kGradQueries, queries);
    output(GraphSpec::kGradKeys, keys);
    output(GraphSpec::kGradValues, values);
  }

  const GraphSpec& spec_;
  fe::graph::Graph& graph_;
};

// Without a handle, the graph must have been given a GPU's properties.
void choose_engines(const GraphSpec& spec, fe::graph::Graph& graph, cudnnHandle_t handle) {
  std::vector unwanted{fe::NumericalNote_t::NONDETERMINISTIC,
                       fe::NumericalNote_t::REDUCED_PRECISION_REDUCTION};
  if (!spec.tensor_cores)
    unwanted.insert(unwanted.end(),
                    {fe::NumericalNote_t::TENSOR_CORE, fe::NumericalNote_t::DOWN_CONVERT_INPUTS});
  ask([&] { return GraphWriter(spec, graph).write(); });
  ask([&] { return graph.build_operation_graph(handle); });
  ask([&] { return graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}); });
  // Attention has no leaner engines to choose from, and is cut into several calls instead.
  if (spec.kind < Kind::kAttention) graph.deselect_workspace_greater_than(kMostCudnnWorkspace);
  ask([&] { return graph.deselect_numeric_notes(unwanted).check_support(); });
}

class BuiltGraph : public Cudnn::Graph {
 public:
  BuiltGraph(const CudnnLibrary& library, const GraphSpec& spec) : library_(library) {
    choose_engines(spec, graph_, library.handle);
    ask([&] { return graph_.build_plans(); });
    ask([&] { return graph_.get_workspace_size(bytes_); });
  }

  Index workspace_bytes() const override { return bytes_; }

  void run(const Queue& queue, const GraphPointers& pointers, void* workspace) const override {
    std::unordered_map<std::int64_t, void*> by_id;
    for (int index = 0; index < GraphSpec::kMostTensors; ++index) {
      if (pointers[index] != nullptr) by_id[index + 1] = const_cast<void*>(pointers[index]);
    }
    library_.check(library_.cudnnSetStream(library_.handle, queue.stream), "cudnnSetStream");
    // The handle outlives streams, and so must not keep one.
    const auto let_go = [this](cudnnHandle_t handle) { library_.cudnnSetStream(handle, nullptr); };
    const std::unique_ptr<cudnnContext, decltype(let_go)> on_stream(library_.handle, let_go);
    ask([&] { return graph_.execute(library_.handle, by_id, workspace); });
  }

 private:
  const CudnnLibrary& library_;
  fe::graph::Graph graph_;
  std::int64_t bytes_ = 0;
};

// Without a device no plan can be built, but an engine's configuration knows its workspace.
class UnbuiltGraph : public fe::graph::Graph {
 public:
  Index workspace_bytes() {
    // Despite its name, that function lists the configurations that are not barred.
    fe::EngineConfigList engines = plans.get_barred_engine_configs();
    std::int64_t bytes = 0;
    ask([&] { return fe::detail::get_workspace_size(engines.at(0), bytes); });
    return bytes + get_fe_workspace_size_subtree();
  }
};

class LoadedCudnn : public Cudnn {
 public:
  LoadedCudnn() { library_.check(library_.cudnnCreate(&library_.handle), "cudnnCreate"); }
  ~LoadedCudnn() override { library_.cudnnDestroy(library_.handle); }
  LoadedCudnn(const LoadedCudnn&) = delete;
  LoadedCudnn& operator=(const LoadedCudnn&) = delete;

  std::unique_ptr<Graph> build(const GraphSpec& spec) override {
    return std::make_unique<BuiltGraph>(library_, spec);
  }

 private:
  CudnnLibrary library_;
};

}  // namespace

std::string cudnn_version() {
  const size_t version = CudnnLibrary().cudnnGetVersion();
  return fmt::format("cuDNN {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::unique_ptr<Cudnn> load_cudnn() { return std::make_unique<LoadedCudnn>(); }

Index workspace_on(const GraphSpec& spec, int architecture, std::string_view properties) {
  const CudnnLibrary library;
  const auto gpu = std::make_shared<fe::DeviceProperties>();
  ask([&] { return gpu->deserialize({properties.begin(), properties.end()}); });
  UnbuiltGraph graph;
  graph.set_device_properties(gpu).set_sm_version(architecture);
  choose_engines(spec, graph, nullptr);
  return graph.workspace_bytes();
}

}  // namespace lockstep::ops::cuda
