#pragma once

#include <map>
#include <memory>

#include "ops/base/error.h"
#include "ops/cuda/kernels.h"
#include "ops/workspace.h"

namespace lockstep::ops::cuda {

class BlasLt;
class Cudnn;

// How cuBLASLt or cuDNN runs all ops with the same name_of(). It is chosen from shapes and the
// library's heuristics, never by timing, so that every run gets the same bits.
class Plan {
 public:
  virtual ~Plan() = default;
  virtual Index workspace_bytes() const = 0;
  virtual void run(const Queue& queue, const Op& op, Workspace scratch) const = 0;
};

using Plans = std::map<std::string, std::shared_ptr<const Plan>>;  // Keyed by name_of(op).

// A library has no plan for an op, or will not run the one that it made. The message is a sentence.
class NoPlan : public Error {
 public:
  explicit NoPlan(const std::string& reason) : Error(ExitStatus::kFailed, reason) {}
};

inline bool may_have_plan(const Op& op) {
  if (const auto* product = std::get_if<Matmul>(&op))
    return product->batch == 1 && !product->out.empty() &&
           product->left.matrix.type == product->right.matrix.type;
  return std::holds_alternative<Convolve>(op) || std::holds_alternative<Attention>(op);
}

// These throw NoPlan. The library must outlive the plan.
std::unique_ptr<Plan> plan_product(const BlasLt& library, const Matmul& op);
std::unique_ptr<Plan> plan_convolution(Cudnn& library, const Convolve& op);
std::unique_ptr<Plan> plan_attention(Cudnn& library, const Attention& op);

}  // namespace lockstep::ops::cuda
