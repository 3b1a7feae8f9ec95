#include "src/sync/gradient_sync.h"

namespace lockstep {
namespace {

// Every rank's optimizer steps by the sum of all shards' gradients, as in PyTorch's DDP.
class SumSync : public GradientSync {
 public:
  explicit SumSync(const SyncContext& context) : GradientSync(context, context.optimizer) {}

  void finish_step(double rate, Index updates) override {
    const bool denoises = context_.optimizer.is_adam() && reducer_.adds_noise();
    SummedGradient gradient = denoises || context_.optimizer.clip_norm > 0
                                  ? reducer_.sum_with_norm(coded_squares_)
                                  : reducer_.sum();
    gradient.is_noisy = denoises;
    apply(gradient, rate, updates);
  }
};

}  // namespace

std::unique_ptr<GradientSync> make_sum_sync(const SyncContext& context) {
  return std::make_unique<SumSync>(context);
}

const SyncKind kSumSync{
    [](const ExchangeSettings& /*settings*/) { return true; },
    [](const ExchangeSettings& /*settings*/, OptimizerSettings asked) { return asked; },
    [](int turns, int of_optimizer) { return of_optimizer + (turns > 1 ? 1 : 0); },
    [](const SyncContext& context) -> std::unique_ptr<Sync> { return make_sum_sync(context); }};

}  // namespace lockstep
