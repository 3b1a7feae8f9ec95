#include "ops/cuda/blas.h"

#include <cublas_v2.h>

#include <limits>

#include "ops/base/error.h"
#include "ops/base/shared_library.h"

namespace lockstep::ops::cuda {
namespace {

// The header also has overloads for old callers, so decltype cannot name these.
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

using GemmStridedBatchedEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t,
                                            int, int, int, const void*, const void*, cudaDataType,
                                            int, long long, const void*, cudaDataType, int,
                                            long long, const void*, void*, cudaDataType, int,
                                            long long, int, cublasComputeType_t, cublasGemmAlgo_t);

int dimension(Index size) {
  if (size > std::numeric_limits<int>::max()) {
    fail("cuBLAS cannot take a matrix with a side of {}. Use a smaller --micro-batch.", size);
  }
  return static_cast<int>(size);
}

}  // namespace

struct Blas::Library {
  SharedLibrary file{fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR), LOCKSTEP_CUDA_LIBRARIES};
  LOCKSTEP_IMPORT(file, cublasCreate);
  LOCKSTEP_IMPORT(file, cublasDestroy);
  LOCKSTEP_IMPORT(file, cublasGetProperty);
  LOCKSTEP_IMPORT(file, cublasGetStatusString);
  LOCKSTEP_IMPORT(file, cublasSetAtomicsMode);
  LOCKSTEP_IMPORT(file, cublasSetMathMode);
  LOCKSTEP_IMPORT(file, cublasSetStream);
  LOCKSTEP_IMPORT(file, cublasSetWorkspace);
  GemmEx* gemm = file.find<GemmEx>("cublasGemmEx");
  GemmStridedBatchedEx* gemms = file.find<GemmStridedBatchedEx>("cublasGemmStridedBatchedEx");
  cublasHandle_t handle = nullptr;

  void check(cublasStatus_t status, const char* call) const {
    if (status != CUBLAS_STATUS_SUCCESS)
      fail("{} failed: {}.", call, cublasGetStatusString(status));
  }
};

std::string Blas::version() {
  const Library library;
  const auto part = [&](libraryPropertyType which) {
    int value = 0;
    library.check(library.cublasGetProperty(which, &value), "cublasGetProperty");
    return value;
  };
  return fmt::format("cuBLAS {}.{}.{}", part(MAJOR_VERSION), part(MINOR_VERSION),
                     part(PATCH_LEVEL));
}

Blas::Blas(Device& device, const Queue& queue)
    : workspace_(device, kWorkspaceBytes), library_(std::make_unique<Library>()) {
  Library& blas = *library_;
  blas.check(blas.cublasCreate(&blas.handle), "cublasCreate");
  // In this order: setting the stream discards the workspace.
  blas.check(blas.cublasSetStream(blas.handle, queue.stream), "cublasSetStream");
  blas.check(blas.cublasSetWorkspace(blas.handle, workspace_.span().data(), kWorkspaceBytes),
             "cublasSetWorkspace");
  blas.check(blas.cublasSetAtomicsMode(blas.handle, CUBLAS_ATOMICS_NOT_ALLOWED),
             "cublasSetAtomicsMode");
  blas.check(blas.cublasSetMathMode(blas.handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
             "cublasSetMathMode");
}

Blas::~Blas() { library_->cublasDestroy(library_->handle); }

void Blas::multiply(const Matmul& op) {
  if (op.out.empty()) return;
  const ConstTensor& left = op.left.matrix;
  const ConstTensor& right = op.right.matrix;
  const int rows = dimension(op.out.rows);
  const int columns = dimension(op.out.columns);
  const int depth = dimension(op.depth());
  const float one = 1;
  const float keep = op.accumulate ? 1 : 0;
  // cuBLAS is column-major, so it sees every matrix transposed: out' = right' * left'.
  const auto flip = [](const Operand& operand) {
    return operand.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  const cublasComputeType_t compute =
      op.tf32 && !left.is_16_bit() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  if (op.batch == 1) {
    return library_->check(
        library_->gemm(library_->handle, flip(op.right), flip(op.left), columns, rows, depth, &one,
                       right.data, cuda_type(right.type), dimension(right.stride), left.data,
                       cuda_type(left.type), dimension(left.stride), &keep, op.out.data,
                       cuda_type(op.out.type), dimension(op.out.stride), compute,
                       CUBLAS_GEMM_DEFAULT),
        "cublasGemmEx");
  }
  library_->check(
      library_->gemms(library_->handle, flip(op.right), flip(op.left), columns, rows, depth, &one,
                      right.data, cuda_type(right.type), dimension(right.stride), op.next.right,
                      left.data, cuda_type(left.type), dimension(left.stride), op.next.left, &keep,
                      op.out.data, cuda_type(op.out.type), dimension(op.out.stride), op.next.out,
                      dimension(op.batch), compute, CUBLAS_GEMM_DEFAULT),
      "cublasGemmStridedBatchedEx");
}

}  // namespace lockstep::ops::cuda
