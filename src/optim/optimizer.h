#pragma once

#include <array>
#include <optional>

#include "ops/base/text.h"
#include "ops/upload.h"
#include "src/model/parameters.h"
#include "src/optim/muon.h"

namespace lockstep {

struct OptimizerSettings {
  ops::UpdateRule rule = ops::UpdateRule::kSgd;
  // Each rule has its own defaults, and leaves empty what it does not use.
  std::optional<double> rate;
  std::optional<double> momentum;
  std::optional<double> beta1;
  std::optional<double> beta2;
  std::optional<double> epsilon;
  std::optional<double> decay;
  double clip_norm = 0;
  double clip_value = 0;
  double max_norm = 0;
  bool only_tables_have_state = false;  // Something else keeps the momentum of the other weights.

  // Fills in the defaults. Returns the flags of the values that it dropped.
  std::vector<std::string> resolve();
  std::vector<std::string> state_names(const Parameters& parameters) const;
  bool is_muon() const { return rule == ops::UpdateRule::kMuon; }
  // Muon counts too, since it leaves some parameters to AdamW.
  bool is_adam() const {
    return rule == ops::UpdateRule::kAdam || rule == ops::UpdateRule::kAdamW || is_muon();
  }
  float first_decay() const { return static_cast<float>(beta1.value_or(momentum.value_or(0))); }
  float second_decay() const { return static_cast<float>(beta2.value_or(momentum.value_or(0))); }
  bool steps_by_sign() const {
    return rule == ops::UpdateRule::kSignum || rule == ops::UpdateRule::kLion;
  }
};

inline constexpr std::array<Named<ops::UpdateRule>, 7> kOptimizers{
    {{"sgd", ops::UpdateRule::kSgd},
     {"adam", ops::UpdateRule::kAdam},
     {"adamw", ops::UpdateRule::kAdamW},
     {"adagrad", ops::UpdateRule::kAdagrad},
     {"signum", ops::UpdateRule::kSignum},
     {"lion", ops::UpdateRule::kLion},
     {"muon", ops::UpdateRule::kMuon}}};

// A gradient summed over all shards, in the layout of the parameters.
struct SummedGradient {
  Floats values;  // The optimizer may overwrite them.
  float scale = 1;
  ops::NormClip norm;     // The optimizer fills in its limit.
  bool is_noisy = false;  // The codec added noise, and `norm` tells how much.
};

class Optimizer {
 public:
  // The ranks of `group` take the same steps, and construct it together.
  Optimizer(const OptimizerSettings& settings, Parameters& parameters, Device& device,
            Stream& stream, const ProcessGroup& group = ProcessGroup(),
            Backend backend = Backend::kAuto);

  // It updates what this rank holds of the parameters' partition. `updates` counts the steps that
  // the state has seen, this one included.
  void step(const SummedGradient& gradient, double rate, Index updates);

  StateDict state_dict() const;

 private:
  void limit_norms() const;
  void step_muon(const ops::Update& update, Floats gradient);

  OptimizerSettings settings_;
  Parameters& parameters_;
  Stream& stream_;
  std::optional<Muon> muon_;
  // What this rank updates, but for Muon's matrices. A second moment has only these ranges.
  PackedRanges elementwise_;
  std::vector<Buffer<float>> state_;
  std::vector<Upload<Index>> rows_;  // For each table.
};

}  // namespace lockstep
