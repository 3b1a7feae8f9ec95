#include "ops/cuda/blas_lt.h"

#include <cublasLt.h>

#include <numeric>

#include "ops/base/shared_library.h"
#include "ops/cuda/blas.h"
#include "ops/cuda/plan.h"

namespace lockstep::ops::cuda {
namespace {

template <class Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, cublasStatus_t (*)(Pointer)>;

// The library's names for epilogues are sums of these flags.
std::uint32_t flags_of(const Epilogue& epilogue) {
  std::uint32_t flags = epilogue.bias.empty() ? 0 : CUBLASLT_EPILOGUE_BIAS;
  if (epilogue.activation == Activation::kRelu) flags |= CUBLASLT_EPILOGUE_RELU;
  if (epilogue.activation == Activation::kGeluTanh)
    flags |= epilogue.pre_activation.empty() ? CUBLASLT_EPILOGUE_GELU : CUBLASLT_EPILOGUE_GELU_AUX;
  return flags != 0 ? flags : std::uint32_t{CUBLASLT_EPILOGUE_DEFAULT};
}

}  // namespace

struct BlasLt::Library {
  SharedLibrary file{fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR), LOCKSTEP_CUDA_LIBRARIES};
  LOCKSTEP_IMPORT(file, cublasLtCreate);
  LOCKSTEP_IMPORT(file, cublasLtDestroy);
  LOCKSTEP_IMPORT(file, cublasLtGetStatusString);
  LOCKSTEP_IMPORT(file, cublasLtMatmul);
  LOCKSTEP_IMPORT(file, cublasLtMatmulAlgoGetHeuristic);
  LOCKSTEP_IMPORT(file, cublasLtMatmulDescCreate);
  LOCKSTEP_IMPORT(file, cublasLtMatmulDescDestroy);
  LOCKSTEP_IMPORT(file, cublasLtMatmulDescSetAttribute);
  LOCKSTEP_IMPORT(file, cublasLtMatmulPreferenceCreate);
  LOCKSTEP_IMPORT(file, cublasLtMatmulPreferenceDestroy);
  LOCKSTEP_IMPORT(file, cublasLtMatmulPreferenceSetAttribute);
  LOCKSTEP_IMPORT(file, cublasLtMatrixLayoutCreate);
  LOCKSTEP_IMPORT(file, cublasLtMatrixLayoutDestroy);
  cublasLtHandle_t handle = nullptr;

  void check(cublasStatus_t status, const char* call) const {
    if (status != CUBLAS_STATUS_SUCCESS)
      throw NoPlan(fmt::format("{} failed: {}.", call, cublasLtGetStatusString(status)));
  }
};

// The algorithm that the library's heuristic ranks first. cuBLASLt is column-major, so it sees
// every matrix transposed: out' = right' * left'.
class BlasLt::Heuristic : public Algorithm {
 public:
  Heuristic(const Library& library, const Matmul& op)
      : library_(library),
        right_(layout(op.right.matrix)),
        left_(layout(op.left.matrix)),
        out_(layout(op.out)),
        product_(nullptr, library.cublasLtMatmulDescDestroy) {
    const bool tf32 = op.tf32 && !op.left.matrix.is_16_bit();
    cublasLtMatmulDesc_t made = nullptr;
    library.check(library.cublasLtMatmulDescCreate(
                      &made, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
                  "cublasLtMatmulDescCreate");
    product_.reset(made);
    set<std::int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, op.right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<std::int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, op.left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, flags_of(op.epilogue));
    if (!op.epilogue.pre_activation.empty())
      set<std::int64_t>(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, op.epilogue.pre_activation.stride);
    point_to(op.epilogue);
  }

  // Returns false if cuBLASLt has no algorithm.
  bool find(const Matmul& op) {
    constexpr std::uint64_t kMostWorkspace = 32 << 20;  // What NVIDIA advises from Hopper on.
    cublasLtMatmulPreference_t made = nullptr;
    library_.check(library_.cublasLtMatmulPreferenceCreate(&made),
                   "cublasLtMatmulPreferenceCreate");
    const Owned<cublasLtMatmulPreference_t> preference(made,
                                                       library_.cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t what, auto value) {
      library_.check(
          library_.cublasLtMatmulPreferenceSetAttribute(made, what, &value, sizeof(value)),
          "cublasLtMatmulPreferenceSetAttribute");
    };
    const auto alignment = [](const ConstTensor& matrix) -> std::uint32_t {
      return std::gcd(matrix.alignment(), matrix.stride * element_bytes(matrix.type));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
    // The other split-K reductions round the partial sums to the result's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(op.right.matrix));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(op.left.matrix));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(op.out));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(op.out));
    int count = 0;
    const cublasStatus_t status = library_.cublasLtMatmulAlgoGetHeuristic(
        library_.handle, product_.get(), right_.get(), left_.get(), out_.get(), out_.get(), made, 1,
        &found_, &count);
    return status == CUBLAS_STATUS_SUCCESS && count > 0;
  }

  Index workspace_bytes() const override { return static_cast<Index>(found_.workspaceSize); }

  void multiply(const Queue& queue, const Matmul& op, void* workspace) const override {
    const float one = 1;
    const float keep = op.accumulate ? 1 : 0;
    point_to(op.epilogue);
    library_.check(
        library_.cublasLtMatmul(library_.handle, product_.get(), &one, op.right.matrix.data,
                                right_.get(), op.left.matrix.data, left_.get(), &keep, op.out.data,
                                out_.get(), op.out.data, out_.get(), &found_.algo, workspace,
                                found_.workspaceSize, queue.stream),
        "cublasLtMatmul");
  }

 private:
  Owned<cublasLtMatrixLayout_t> layout(const ConstTensor& matrix) const {
    cublasLtMatrixLayout_t made = nullptr;
    library_.check(library_.cublasLtMatrixLayoutCreate(&made, cuda_type(matrix.type),
                                                       matrix.columns, matrix.rows, matrix.stride),
                   "cublasLtMatrixLayoutCreate");
    return {made, library_.cublasLtMatrixLayoutDestroy};
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t what, T value) const {
    library_.check(library_.cublasLtMatmulDescSetAttribute(product_.get(), what, &value, sizeof(T)),
                   "cublasLtMatmulDescSetAttribute");
  }

  void point_to(const Epilogue& epilogue) const {
    if (!epilogue.bias.empty())
      set<const void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, epilogue.bias.data);
    if (!epilogue.pre_activation.empty())
      set<void*>(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, epilogue.pre_activation.data);
  }

  const Library& library_;
  Owned<cublasLtMatrixLayout_t> right_;
  Owned<cublasLtMatrixLayout_t> left_;
  Owned<cublasLtMatrixLayout_t> out_;
  Owned<cublasLtMatmulDesc_t> product_;
  cublasLtMatmulHeuristicResult_t found_{};
};

BlasLt::BlasLt() : library_(std::make_unique<Library>()) {
  library_->check(library_->cublasLtCreate(&library_->handle), "cublasLtCreate");
}

BlasLt::~BlasLt() { library_->cublasLtDestroy(library_->handle); }

std::unique_ptr<BlasLt::Algorithm> BlasLt::algorithm_for(const Matmul& op) const {
  auto heuristic = std::make_unique<Heuristic>(*library_, op);
  if (!heuristic->find(op)) return nullptr;
  return heuristic;
}

}  // namespace lockstep::ops::cuda
