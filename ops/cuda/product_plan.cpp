// Products through cuBLASLt, padded for tensor cores and with the epilogue fused where possible.
#include "ops/cuda/blas_lt.h"
#include "ops/cuda/plan.h"

namespace lockstep::ops::cuda {
namespace {

bool suits_tensor_cores(const ConstTensor& matrix) {
  return matrix.alignment() == kWidestAccess && padded_length(matrix.stride) == matrix.stride;
}

// A padded copy pays off only if each of its values takes part in about 128 multiply-adds.
bool is_worth_padding(const Matmul& op) {
  constexpr Index kLeastSide = 128;
  if (!op.left.matrix.is_16_bit() && !op.tf32) return false;
  return op.left.matrix.is_padded || op.out.is_padded ||
         std::min({op.out.rows, op.out.columns, op.depth()}) >= kLeastSide;
}

// The matrices as the library gets them. Each is the op's own, perhaps widened into its padding, or
// a copy in the workspace.
struct Matrices {
  Matrices(const Matmul& op, Workspace& scratch) {
    const bool pads = is_worth_padding(op);
    // Only a dimension that is some matrix's row length has to be aligned.
    const auto side = [&](Index size, bool along_rows) {
      return pads && along_rows ? padded_length(size) : size;
    };
    const auto place = [&](const ConstTensor& own, Index rows, Index columns) {
      const bool fits = rows == own.rows && columns <= (own.is_padded ? own.stride : own.columns);
      if (pads && !(fits && suits_tensor_cores(own)))
        return scratch.matrix(own.type, rows, columns);
      // The cast is safe: in an input, only the padding is ever written.
      Tensor same(const_cast<std::byte*>(own.data), own.type, rows, columns);
      same.stride = own.stride;
      return same;
    };
    const Index rows = side(op.out.rows, op.left.transposed);
    const Index columns = side(op.out.columns, true);
    const Index depth = side(op.depth(), !op.left.transposed || op.right.transposed);
    left = op.left.transposed ? place(op.left.matrix, depth, rows)
                              : place(op.left.matrix, rows, depth);
    right = op.right.transposed ? place(op.right.matrix, columns, depth)
                                : place(op.right.matrix, depth, columns);
    out = place(op.out, rows, columns);
    if (!own_bias(op).empty()) bias = place(own_bias(op), 1, columns);
  }

  // cuBLASLt takes a bias in the type of the result.
  static const ConstTensor& own_bias(const Matmul& op) {
    return op.out.is_16_bit() ? op.working_bias : op.epilogue.bias;
  }

  bool can_fuse(const Matmul& op) const {
    const Epilogue& epilogue = op.epilogue;
    if (epilogue.empty() || out.data != op.out.data || !epilogue.residual.empty()) return false;
    if (!epilogue.bias.empty() && (bias.empty() || bias.alignment() < kWidestAccess)) return false;
    if (!epilogue.pre_activation.empty()) {
      return epilogue.activation == Activation::kGeluTanh && out.columns == op.out.columns &&
             suits_tensor_cores(epilogue.pre_activation);
    }
    return epilogue.activation == Activation::kIdentity ||
           epilogue.activation == Activation::kRelu || epilogue.activation == Activation::kGeluTanh;
  }

  Matmul product(const Matmul& op, bool fused) const {
    return {
        {left, op.left.transposed},
        {right, op.right.transposed},
        out,
        op.accumulate && out.data == op.out.data,
        fused ? Epilogue{bias, op.epilogue.activation, {}, op.epilogue.pre_activation} : Epilogue(),
        op.tf32};
  }

  Tensor left;
  Tensor right;
  Tensor out;
  Tensor bias;
};

class ProductPlan : public Plan {
 public:
  ProductPlan(const BlasLt& library, const Matmul& op) {
    Workspace scratch;
    const Matrices matrices(op, scratch);
    if (matrices.can_fuse(op)) algorithm_ = library.algorithm_for(matrices.product(op, true));
    is_fused_ = algorithm_ != nullptr;
    if (!is_fused_) algorithm_ = library.algorithm_for(matrices.product(op, false));
    if (!algorithm_) throw NoPlan("cuBLASLt has no algorithm.");
    bytes_ = scratch.used() + algorithm_->workspace_bytes();
  }

  Index workspace_bytes() const override { return bytes_; }

  void run(const Queue& queue, const Op& any, Workspace scratch) const override {
    const auto& op = std::get<Matmul>(any);
    const Matrices matrices(op, scratch);
    const Matmul product = matrices.product(op, is_fused_);
    const auto fill = [&](const ConstTensor& own, const Tensor& padded) {
      cuda::run(queue, padded.data != own.data
                           ? Pad{own, padded}
                           : Pad{{}, padded.column_range({own.columns, padded.columns})});
    };
    fill(op.left.matrix, matrices.left);
    fill(op.right.matrix, matrices.right);
    if (is_fused_) fill(Matrices::own_bias(op), matrices.bias);
    if (product.accumulate) fill(op.out, matrices.out);
    algorithm_->multiply(queue, product, scratch.take(algorithm_->workspace_bytes()));
    if (is_fused_ || (matrices.out.data == op.out.data && op.epilogue.empty())) return;
    cuda::run(queue, Pointwise{matrices.out.block({0, op.out.rows}, {0, op.out.columns}), op.out,
                               op.accumulate ? Epilogue{.residual = op.out} : op.epilogue});
  }

 private:
  std::unique_ptr<BlasLt::Algorithm> algorithm_;
  bool is_fused_ = false;
  Index bytes_ = 0;
};

}  // namespace

std::unique_ptr<Plan> plan_product(const BlasLt& library, const Matmul& op) {
  return std::make_unique<ProductPlan>(library, op);
}

}  // namespace lockstep::ops::cuda
