#include "src/sync/sync.h"

namespace lockstep {
namespace {

// Every rank's optimizer steps by the sum of all shards' gradients, as in PyTorch's DDP.
class SumSync : public Sync {
 public:
  explicit SumSync(const SyncContext& context) : Sync(context, context.optimizer) {}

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

const SyncKind kSumSync{[](const ExchangeSettings& /*settings*/) { return true; },
                        [](OptimizerSettings asked) { return asked; }, 0,
                        [](const SyncContext& context) -> std::unique_ptr<Sync> {
                          return std::make_unique<SumSync>(context);
                        }};

}  // namespace lockstep
