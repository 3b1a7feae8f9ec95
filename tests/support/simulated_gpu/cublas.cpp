// Written from the cuBLAS guide's definition of GEMM: C = alpha op(A) op(B) + beta C, column-major.
#include <cublas_v2.h>

#include "tests/support/simulated_gpu/matrices.h"

using namespace simulated;

struct cublasContext {  // NOLINT(readability-identifier-naming): cuBLAS's name.
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  identity_of_current_gpu();
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  drain_and_join_all();
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetProperty(libraryPropertyType /*type*/, int* value) {
  *value = 0;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "an invalid value" : "not supported";
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  *handle = {stream};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t /*bytes*/) {
  handle->has_workspace = place_of(workspace) == Place::kDevice &&
                          reinterpret_cast<std::uintptr_t>(workspace) % 256 == 0;
  return handle->has_workspace ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasSetAtomicsMode(cublasHandle_t /*handle*/, cublasAtomicsMode_t mode) {
  require(mode == CUBLAS_ATOMICS_NOT_ALLOWED, "cuBLAS would not repeat with atomics");
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType type_a, int lda, long long stride_a,
    const void* b, cudaDataType type_b, int ldb, long long stride_b, const void* beta, void* c,
    cudaDataType type_c, int ldc, long long stride_c, int count, cublasComputeType_t compute,
    cublasGemmAlgo_t /*algorithm*/) {
  require(count == 1 || stride_c >= static_cast<long long>(ldc) * (n - 1) + m,
          "the results of a batch overlap");
  require(handle->has_workspace, "cuBLAS would not repeat without a workspace for each stream");
  require(c != a && c != b, "a product overwrites its operand");
  const Matrix left{a, type_a, op_a != CUBLAS_OP_N, m, k, lda};
  const Matrix right{b, type_b, op_b != CUBLAS_OP_N, k, n, ldb};
  const Matrix out{c, type_c, false, m, n, ldc};
  if (!left.is_valid() || !right.is_valid() || !out.is_valid()) return CUBLAS_STATUS_INVALID_VALUE;
  const bool tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  if (type_a != type_b || (type_c != CUDA_R_32F && type_c != type_a) ||
      (tf32 ? type_a != CUDA_R_32F : compute != CUBLAS_COMPUTE_32F)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  const Product product{
      left, right, out, *static_cast<const float*>(alpha), *static_cast<const float*>(beta), tf32};
  Launch launch = product.launch("cuBLAS product");
  launch.bytes *= count;
  enqueue(handle->stream, launch, [=] {
    const auto advance = [](Matrix& matrix, long long stride) {
      matrix.values = static_cast<const char*>(matrix.values) + stride * width_of(matrix.type);
    };
    Product next = product;
    for (int i = 0; i < count; ++i) {
      next.work_out([](size_t /*row*/, size_t /*column*/, float value) { return value; });
      advance(next.a, stride_a);
      advance(next.b, stride_b);
      advance(next.c, stride_c);
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void* alpha, const void* a,
                            cudaDataType type_a, int lda, const void* b, cudaDataType type_b,
                            int ldb, const void* beta, void* c, cudaDataType type_c, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, type_a, lda, 0, b,
                                    type_b, ldb, 0, beta, c, type_c, ldc, 0, 1, compute, algorithm);
}
