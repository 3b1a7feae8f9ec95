#include "src/infer/outputs.h"

#include <cmath>

namespace lockstep {

void interpret(const Task& task, ConstFloats outputs, std::span<double> out) {
  if (task.loss == LossKind::kSoftmax) {
    const double largest = std::ranges::max(outputs);
    double total = 0;
    for (const double logit : outputs) total += std::exp(logit - largest);
    std::ranges::transform(outputs, out.begin(), [&](double logit) {
      return static_cast<float>(std::exp(logit - largest) / total);
    });
    return;
  }
  const auto sigmoid = [](double logit) { return static_cast<float>(1 / (1 + std::exp(-logit))); };
  if (task.has_two_classes())
    return void(
        std::ranges::copy(std::array{sigmoid(-outputs[0]), sigmoid(outputs[0])}, out.begin()));
  for (size_t i = 0; i < outputs.size(); ++i) {
    out[i] = task.loss == LossKind::kLogistic ? sigmoid(outputs[i])
             : !task.schema
                 ? outputs[i]
                 : outputs[i] * task.schema->targets[i].deviation + task.schema->targets[i].mean;
  }
}

}  // namespace lockstep
