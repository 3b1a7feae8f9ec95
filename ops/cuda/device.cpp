#include <nvtx3/nvToolsExt.h>

#include <set>

#include "ops/base/error.h"
#include "ops/base/text.h"
#include "ops/cuda/blas_lt.h"
#include "ops/cuda/cudnn.h"
#include "ops/cuda/plan_check.h"
#include "ops/gpu.h"

namespace lockstep::ops::cuda {

namespace {

// Their versions decide the bits.
std::string library_versions() {
  const std::string blas = Blas::version();
  try {
    return blas + ", " + cudnn_version();
  } catch (const Error&) {
    return blas + ", no cuDNN";  // The first op that wants it says why.
  }
}

class CudaDevice : public Device {
 public:
  CudaDevice(const Gpu& gpu, const Timeout& timeout)
      : gpu_(gpu), waiter_{timeout}, libraries_(library_versions()) {
    check(cudaSetDevice(gpu.ordinal), "cudaSetDevice");
  }

  std::string model() const override { return fmt::format("{} ({})", gpu_.name, libraries_); }
  std::string description() const override { return fmt::format("{}, {}", model(), gpu_.uuid); }
  bool is_host() const override { return false; }
  bool multiplies(DType type) const override {
    return type != DType::kBf16 || gpu_.generation >= 8;
  }

  Index available_bytes() const override {
    size_t available = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&available, &total), "cudaMemGetInfo");
    return static_cast<Index>(available);
  }

  Index workspace_bytes(std::span<const Op> ops) override {
    Index most = 0;
    for (const Op& op : ops) {
      const Plan* plan = may_have_plan(op) ? candidate_for(op).plan.get() : nullptr;
      most = std::max(
          most, plan != nullptr ? plan->workspace_bytes() : CudaStream::fallback_workspace(op));
    }
    return most + CudaStream::kOwnBytes;
  }

  std::unique_ptr<Stream> make_stream(Priority priority) override {
    return std::make_unique<CudaStream>(*this, waiter_, plans_, priority);
  }
  std::unique_ptr<Event> make_event() override {
    return std::make_unique<CudaEvent>(waiter_, cudaEventDisableTiming);
  }
  std::unique_ptr<Event> make_timed_event() override {
    return std::make_unique<CudaEvent>(waiter_, cudaEventDefault);
  }
  void begin_label(const char* name) override { nvtxRangePushA(name); }
  void end_label() override { nvtxRangePop(); }
  void check_while_waiting(const void* owner, const std::function<void()>& check) override {
    waiter_.checks.erase(owner);
    if (check) waiter_.checks[owner] = check;
  }

  std::vector<PlanCheck> adopt_plans(std::span<const Op> ops) override {
    std::vector<PlanCheck> checks;
    std::set<std::string> seen;
    std::optional<CudaStream> stream;
    for (const Op& op : ops) {
      if (!may_have_plan(op) || !seen.insert(name_of(op)).second) continue;
      PlanCheck& verdict = checks.emplace_back(PlanCheck{name_of(op)});
      if (plans_.contains(verdict.name)) continue;
      if (!stream) stream.emplace(*this, waiter_, plans_, Priority::kNormal);
      const Candidate& candidate = candidate_for(op);
      try {
        if (!candidate.plan) throw NoPlan(candidate.refusal);
        verdict.fault = fault_of(*candidate.plan, op, *this, *stream);
        verdict.is_wrong = !verdict.fault.empty();
        if (!verdict.is_wrong) plans_[verdict.name] = candidate.plan;
      } catch (const NoPlan& refusal) {
        verdict.fault = refusal.what();
      }
    }
    return checks;
  }
  void drop_plan(const std::string& name) override { plans_.erase(name); }

  // Allocating and freeing may wait for all work on the device.
  void* allocate(Index bytes, Memory memory) override {
    const bool pinned = memory == Memory::kHost;
    const char* call = pinned ? "cudaMallocHost" : "cudaMalloc";
    void* pointer = nullptr;
    const cudaError_t status = waiter_.deadline.guard(call, [&] {
      return pinned ? cudaMallocHost(&pointer, bytes) : cudaMalloc(&pointer, bytes);
    });
    if (status == cudaErrorMemoryAllocation) {
      fail(
          "out of {} memory: {} more is needed{}. Use a smaller --micro-batch or model, and see "
          "that no other job uses {}.",
          pinned ? "pinned host" : "GPU", format_bytes(static_cast<double>(bytes)),
          pinned ? ""
                 : fmt::format(", and {} is free",
                               format_bytes(static_cast<double>(available_bytes()))),
          gpu_.uuid);
    }
    check(status, call);
    return pointer;
  }

  // A failure here repeats an earlier one, which a checked call has reported.
  void release(void* pointer, Memory memory) noexcept override {
    waiter_.deadline.guard("cudaFree", [&] {
      return memory == Memory::kHost ? cudaFreeHost(pointer) : cudaFree(pointer);
    });
  }

 private:
  // A plan that has not been checked yet, or why there is none.
  struct Candidate {
    std::shared_ptr<const Plan> plan;
    std::string refusal;
  };

  // cuDNN may take seconds to build a plan, so each is built once.
  const Candidate& candidate_for(const Op& op) {
    const auto [entry, is_new] = candidates_.try_emplace(name_of(op));
    try {
      if (is_new) entry->second.plan = plan_for(op);
    } catch (const NoPlan& refusal) {
      entry->second.refusal = refusal.what();
    }
    return entry->second;
  }

  // Each library is set up when an op first wants it.
  std::unique_ptr<Plan> plan_for(const Op& op) {
    try {
      if (const auto* product = std::get_if<Matmul>(&op)) {
        if (!blas_lt_) blas_lt_ = std::make_unique<BlasLt>();
        return plan_product(*blas_lt_, *product);
      }
      if (!cudnn_) cudnn_ = load_cudnn();
    } catch (const Error& error) {
      throw NoPlan(error.what());
    }
    if (const auto* attention = std::get_if<Attention>(&op))
      return plan_attention(*cudnn_, *attention);
    return plan_convolution(*cudnn_, std::get<Convolve>(op));
  }

  Gpu gpu_;
  Waiter waiter_;
  std::string libraries_;
  std::unique_ptr<BlasLt> blas_lt_;
  std::unique_ptr<Cudnn> cudnn_;
  std::map<std::string, Candidate> candidates_;
  Plans plans_;
};

}  // namespace
}  // namespace lockstep::ops::cuda

std::unique_ptr<lockstep::Device> lockstep::make_cuda_device(const Gpu& gpu,
                                                             const Timeout& timeout) {
  return std::make_unique<ops::cuda::CudaDevice>(gpu, timeout);
}

void* lockstep::native_handle(Stream& stream) {
  return dynamic_cast<ops::cuda::CudaStream&>(stream).queue().stream;
}
