// Written from cublasLt.h: D = epilogue(alpha op(A) op(B) + beta C), column-major.
#include <cublasLt.h>

#include <cmath>
#include <cstring>
#include <map>

#include "tests/support/simulated_gpu/matrices.h"

using namespace simulated;

struct cublasLtContext {};  // NOLINT(readability-identifier-naming): cuBLASLt's name.

namespace {

// What lies behind each kind of descriptor.
struct Descriptor {
  Matrix layout;
  cublasComputeType_t compute;
  std::map<int, std::uint64_t> attributes;

  std::uint64_t get(int name, std::uint64_t fallback = 0) const {
    return attributes.contains(name) ? attributes.at(name) : fallback;
  }
  const void* pointer(int name) const { return std::bit_cast<const void*>(get(name)); }
};

constexpr size_t kOwnWorkspace = 1024;

Descriptor& behind(void* handle) { return *static_cast<Descriptor*>(handle); }

template <class Handle>
cublasStatus_t create(Handle* handle, const Descriptor& contents) {
  *handle = reinterpret_cast<Handle>(new Descriptor(contents));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* handle) {
  delete &behind(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_attribute(void* handle, int name, const void* value, size_t bytes,
                             bool is_wide) {
  if (bytes != (is_wide ? 8 : 4)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&(behind(handle).attributes[name] = 0), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

Matrix operand(void* layout, const void* values, std::uint64_t operation = CUBLAS_OP_N) {
  Matrix matrix = behind(layout).layout;
  matrix.values = values;
  matrix.transposed = operation != CUBLAS_OP_N;
  if (matrix.transposed) std::swap(matrix.rows, matrix.columns);
  return matrix;
}

struct FusedProduct {
  FusedProduct(const Descriptor& described, const Product& plain)
      : product(plain),
        epilogue(described.get(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_DEFAULT)),
        bias{described.pointer(CUBLASLT_MATMUL_DESC_BIAS_POINTER),
             plain.c.type,
             false,
             plain.c.rows,
             has(CUBLASLT_EPILOGUE_BIAS) ? 1 : 0,
             plain.c.rows},
        aux{described.pointer(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER),
            plain.c.type,
            false,
            plain.c.rows,
            has(CUBLASLT_EPILOGUE_GELU_AUX) ? plain.c.columns : 0,
            static_cast<int>(described.get(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD))} {}

  bool has(std::uint64_t flags) const { return (epilogue & flags) == flags; }

  void check() const {
    const auto& [a, b, c, alpha, beta, tf32] = product;
    require(a.is_valid() && b.is_valid() && c.is_valid() && a.rows == c.rows &&
                b.columns == c.columns && a.columns == b.rows,
            "cuBLASLt got matrices that do not fit");
    require(a.type == b.type && (c.type == a.type || c.type == CUDA_R_32F) &&
                (!tf32 || a.type == CUDA_R_32F),
            "cuBLASLt has no such types");
    constexpr std::uint64_t kKnown = CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
    require(epilogue == CUBLASLT_EPILOGUE_DEFAULT || (epilogue & ~kKnown) == 0 ||
                (epilogue | CUBLASLT_EPILOGUE_BIAS) == CUBLASLT_EPILOGUE_RELU_BIAS,
            "that epilogue is not simulated");
    require(aux.columns == 0 || (aux.leading % 8 == 0 && aux.leading >= aux.rows),
            "cuBLASLt got a bad leading dimension for gelu's input");
  }

  void work_out() const {
    bias.use(Use::kRead);
    aux.use(Use::kWrite);
    product.work_out([&](size_t row, size_t column, float x) {
      if (has(CUBLASLT_EPILOGUE_BIAS)) x += bias.at(row, 0);
      if (has(CUBLASLT_EPILOGUE_GELU_AUX)) aux.set(row, column, x);
      if (has(CUBLASLT_EPILOGUE_RELU)) return std::fmax(x, 0.0F);
      if (!has(CUBLASLT_EPILOGUE_GELU)) return x;
      return 0.5F * x * (1 + std::tanh(0.7978845608F * (x + 0.044715F * x * x * x)));
    });
    const Matrix& c = product.c;
    c.set(c.rows - 1, 0, spoiled("product", c.at(c.rows - 1, 0)));
  }

  Product product;
  std::uint64_t epilogue;
  Matrix bias;
  Matrix aux;
};

FusedProduct fused(void* description, void* a_layout, const void* a, void* b_layout, const void* b,
                   void* d_layout, const void* d, float alpha = 1, float beta = 0) {
  const Descriptor& described = behind(description);
  const FusedProduct all(
      described,
      {operand(a_layout, a, described.get(CUBLASLT_MATMUL_DESC_TRANSA)),
       operand(b_layout, b, described.get(CUBLASLT_MATMUL_DESC_TRANSB)), operand(d_layout, d),
       alpha, beta, described.compute == CUBLAS_COMPUTE_32F_FAST_TF32});
  all.check();
  return all;
}

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  identity_of_current_gpu();
  *handle = new cublasLtContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "an invalid value"; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  return create(layout, {{nullptr, type, false, static_cast<int>(rows), static_cast<int>(columns),
                          static_cast<int>(leading)}});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description,
                                        cublasComputeType_t compute, cudaDataType_t scale_type) {
  require(scale_type == CUDA_R_32F, "only scales in fp32 are simulated");
  return create(description, {.compute = compute});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, {});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy(layout);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  return destroy(description);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  return set_attribute(description, name, value, bytes,
                       name == CUBLASLT_MATMUL_DESC_BIAS_POINTER ||
                           name == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER ||
                           name == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  return set_attribute(preference, name, value, bytes,
                       name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
}

// Like the real one, it lacks epilogues for some products: here, for those that are not aligned.
// Its algorithm relies on all the alignment that it was promised.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t /*c*/,
                                              cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t found[], int* count) {
  const FusedProduct all = fused(description, a, nullptr, b, nullptr, d, nullptr);
  const Descriptor& wishes = behind(preference);
  require(wishes.get(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_MASK) ==
              CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
          "cuBLASLt might add partial sums in 16 bits");
  const bool lacks_epilogue =
      all.epilogue != CUBLASLT_EPILOGUE_DEFAULT && !all.product.launch("").is_aligned;
  *count = lacks_epilogue || is_named_by("SIMULATED_MISSING", "product") ? 0 : 1;
  if (*count == 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  found[0] = {.algo = {{wishes.get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 256),
                        wishes.get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 256),
                        wishes.get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 256)}},
              .workspaceSize = kOwnWorkspace};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  require(c == d && c_layout == d_layout, "only products in place are simulated");
  require(d != a && d != b, "a product overwrites its operand");
  require(algorithm != nullptr, "cuBLASLt might not repeat without a fixed algorithm");
  const auto lies_on = [](const void* pointer, std::uint64_t bytes) {
    return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
  };
  const FusedProduct all =
      fused(description, a_layout, a, b_layout, b, d_layout, d, *static_cast<const float*>(alpha),
            *static_cast<const float*>(beta));
  require(lies_on(a, algorithm->data[0]) && lies_on(b, algorithm->data[1]) &&
              lies_on(d, algorithm->data[2]) && lies_on(all.bias.values, 16) &&
              lies_on(all.aux.values, 16) && lies_on(workspace, 256),
          "cuBLASLt got less alignment than its algorithm needs");
  require(workspace_bytes >= kOwnWorkspace, "cuBLASLt got too small a workspace");
  Launch launch = all.product.launch("cuBLASLt product");
  launch.bytes += all.bias.bytes() + all.aux.bytes();
  enqueue(stream, launch, [=] {
    touch(workspace, kOwnWorkspace, Use::kWrite);
    all.work_out();
  });
  return CUBLAS_STATUS_SUCCESS;
}
