#include <cmath>

#include "src/sync/gradient_sync.h"

namespace lockstep {
namespace {

// Every rank's optimizer steps by the sum of all shards' gradients, as in PyTorch's DDP.
class SumSync : public GradientSync {
 public:
  explicit SumSync(const SyncContext& context)
      : GradientSync(context, context.optimizer),
        norm_squares_(context.device, 2),
        norm_copied_(context.device.make_event()) {}

  void finish_step(double rate, Index updates) override {
    const bool denoises = context_.optimizer.is_adam() && reducer_.adds_noise();
    const bool reads_back = group().is_leader() && plan().exchanges();
    SummedGradient gradient = denoises || context_.optimizer.clip_norm > 0 || reads_back
                                  ? reducer_.sum_with_norm(squares_.compressed)
                                  : reducer_.sum();
    gradient.is_noisy = denoises;
    if (reads_back) {  // Before the update, so that the device has work while the host waits.
      norm_ = gradient.norm;
      context_.stream.copy(std::span(norm_.squares, 2), norm_squares_.span());
      context_.stream.record(*norm_copied_);
      norm_.squares = norm_squares_.span().data();
    }
    apply(gradient, rate, updates);
  }

  std::optional<double> gradient_norm() override {
    if (!group().is_leader()) return {};
    if (!plan().exchanges())
      return std::sqrt(squares_.compressed + squares_.fp32) / step_.loss_scale;
    reducer_.progress_until(*norm_copied_);
    return std::sqrt(norm_.true_compressed_squares() + norm_.squares[1]) / step_.loss_scale;
  }

 private:
  ops::NormClip norm_;
  HostBuffer<double> norm_squares_;
  std::unique_ptr<Event> norm_copied_;
};

}  // namespace

std::unique_ptr<GradientSync> make_sum_sync(const SyncContext& context) {
  return std::make_unique<SumSync>(context);
}

const SyncKind kSumSync{
    [](const ExchangeSettings& /*settings*/) { return true; },
    [](const ExchangeSettings& /*settings*/, OptimizerSettings asked) { return asked; },
    [](const ExchangePlan& plan, const StateSizes& sizes) {
      return SyncMemory{sizes.optimizer + (plan.turns() > 1 ? sizes.gradient : 0),
                        sizes.optimizer_state};
    },
    [](const SyncContext& context) -> std::unique_ptr<Sync> { return make_sum_sync(context); }};

}  // namespace lockstep
