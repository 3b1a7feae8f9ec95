#include "src/optim/optimizer.h"

#include <cmath>

#include "ops/base/trace.h"

namespace lockstep {
namespace {

using ops::UpdateRule;

OptimizerSettings defaults_of(UpdateRule rule) {
  switch (rule) {
    case UpdateRule::kSgd: return {.rate = 0.01, .momentum = 0, .decay = 0};
    case UpdateRule::kAdam:
      return {.rate = 0.001, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8, .decay = 0};
    case UpdateRule::kAdamW:
      return {.rate = 0.001, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8, .decay = 0.01};
    case UpdateRule::kMuon:
      return {.rate = 0.001,
              .momentum = 0.95,
              .beta1 = 0.9,
              .beta2 = 0.999,
              .epsilon = 1e-8,
              .decay = 0.01};
    case UpdateRule::kAdagrad: return {.rate = 0.01, .epsilon = 1e-7, .decay = 0};
    case UpdateRule::kSignum: return {.rate = 0.0003, .momentum = 0.9, .decay = 0};
    case UpdateRule::kLion: return {.rate = 0.0001, .beta1 = 0.9, .beta2 = 0.99, .decay = 0};
  }
  return {};
}

float single(std::optional<double> value) { return static_cast<float>(value.value_or(0)); }

float bias_correction(float beta, Index updates) {
  return static_cast<float>(
      1 / (1 - std::pow(static_cast<double>(beta), static_cast<double>(updates))));
}

}  // namespace

std::vector<std::string> OptimizerSettings::resolve() {
  using Field = std::optional<double> OptimizerSettings::*;
  constexpr std::array<Named<Field>, 6> kFields{{{"lr", &OptimizerSettings::rate},
                                                 {"momentum", &OptimizerSettings::momentum},
                                                 {"beta1", &OptimizerSettings::beta1},
                                                 {"beta2", &OptimizerSettings::beta2},
                                                 {"epsilon", &OptimizerSettings::epsilon},
                                                 {"weight-decay", &OptimizerSettings::decay}}};
  const OptimizerSettings defaults = defaults_of(rule);
  std::vector<std::string> dropped;
  for (const auto& [flag, field] : kFields) {
    if (this->*field && !(defaults.*field)) dropped.emplace_back(flag);
    if (!(this->*field) || !(defaults.*field)) this->*field = defaults.*field;
  }
  return dropped;
}

std::vector<std::string> OptimizerSettings::state_names(const Parameters& parameters) const {
  if (only_tables_have_state && parameters.tables().empty()) return {};
  switch (rule) {
    case UpdateRule::kSgd:
    case UpdateRule::kSignum: break;
    case UpdateRule::kLion: return {"momentum"};
    case UpdateRule::kAdam:
    case UpdateRule::kAdamW: return {"mean", "mean_square"};
    case UpdateRule::kMuon: return {"first_moment", "second_moment"};
    case UpdateRule::kAdagrad: return {"history"};
  }
  if (momentum > 0) return {"momentum"};
  return {};
}

Optimizer::Optimizer(const OptimizerSettings& settings, Parameters& parameters, Device& device,
                     Stream& stream, const ProcessGroup& group, Backend backend)
    : settings_(settings),
      parameters_(parameters),
      stream_(stream),
      state_(settings.state_names(parameters).size()) {
  if (settings.is_muon()) muon_.emplace(parameters, group, backend, device, stream);
  elementwise_ = parameters.held().without(muon_ ? muon_->ranges() : std::vector<Range>());
  for (size_t i = 0; i < state_.size(); ++i) {
    state_[i] = Buffer<float>(device, (i == 0 ? parameters.held() : elementwise_).size());
    stream.zero(state_[i].span());
  }
  for (const Parameter* table : parameters.tables())
    rows_.emplace_back(device, std::min(table->shape.front(), table->gradient.rows));
}

// Nesterov's direction is Lion's, with the square of the momentum for its first beta.
void Optimizer::step_muon(const ops::Update& update, Floats gradient) {
  if (!muon_) return;
  const float momentum = single(settings_.momentum);
  for (const Range matrices : muon_->ranges()) {
    for (const Range range : parameters_.held().within(matrices)) {
      const Floats own = state_[0][parameters_.held().place_of(range)];
      stream_.run(ops::MomentumDirection{slice(gradient, range), own, own, momentum * momentum,
                                         momentum, update.gradient_scale, update.clip_value,
                                         update.clip});
    }
  }
  muon_->step(gradient, update.rate, single(settings_.decay));
}

void Optimizer::step(const SummedGradient& gradient, double rate, Index updates) {
  ops::Update update{.rule = settings_.is_muon() ? UpdateRule::kAdamW : settings_.rule,
                     .rate = single(rate),
                     .beta1 = settings_.first_decay(),
                     .beta2 = settings_.second_decay(),
                     .epsilon = single(settings_.epsilon),
                     .gradient_scale = gradient.scale,
                     .clip_value = single(settings_.clip_value),
                     .clip = gradient.norm};
  update.first_correction = bias_correction(update.beta1, updates);
  update.second_correction = bias_correction(update.beta2, updates);
  update.clip.limit = single(settings_.clip_norm);
  if (update.clip.limit > 0 && update.clip.squares == nullptr)
    fail("clipping needs the gradient's norm, and the sync gave none.");
  const TraceSpan span(stream_, Activity::kCompute, "optimizer");

  const auto apply = [&](Range range, Range of_gradient, float decay) {
    update.weights = parameters_.master(range);
    update.gradient = slice(gradient.values, of_gradient);
    if (!state_.empty() && (!settings_.only_tables_have_state || !update.ids.empty()))
      update.first = state_[0][parameters_.held().place_of(range)];
    if (state_.size() > 1) update.second = state_[1][elementwise_.place_of(range)];
    const Tensor working = parameters_.working();
    update.working = range.end <= working.size() ? working.column_range(range) : Tensor();
    update.decay = decay;
    if (!of_gradient.empty()) stream_.run(update);
  };
  const auto apply_within = [&](Range region, float decay) {
    for (const Range range : elementwise_.within(region)) apply(range, range, decay);
  };
  const Range noisy{0, gradient.is_noisy ? parameters_.compressed().end : 0};
  const Range rest{parameters_.decaying().end, parameters_.trained().end};
  update.denoises = true;
  apply_within(noisy, single(settings_.decay));
  update.denoises = false;
  apply_within({noisy.end, rest.begin}, single(settings_.decay));
  apply_within(rest, 0);
  step_muon(update, gradient.values);

  const float limit = single(settings_.max_norm);
  for (size_t i = 0; i < rows_.size(); ++i) {
    const Parameter& table = *parameters_.tables()[i];
    update.ids = rows_[i].send(stream_, table.rows);
    apply(table.range,
          {table.gradient_begin, table.gradient_begin + std::ssize(table.rows) * table.width()},
          single(settings_.decay));
    if (limit > 0)
      stream_.run(ops::LimitColumns{table.values, update.ids, table.unit_shape.first,
                                    table.unit_shape.second, limit});
  }
  if (limit > 0) limit_norms();
  parameters_.note_new_working_copy();
}

// Under --max-norm a partition keeps each matrix whole.
void Optimizer::limit_norms() const {
  const float limit = single(settings_.max_norm);
  for (const Parameter* matrix : parameters_.all()) {
    if (matrix->is_frozen || matrix->role != Parameter::Role::kDense || matrix->shape.size() < 2 ||
        parameters_.held().within(matrix->range).empty())
      continue;
    const Index last = matrix->shape.back();
    const auto [depth, columns] = matrix->unit_shape.first > 0
                                      ? matrix->unit_shape
                                      : std::pair(matrix->range.size() / last, last);
    const Tensor working = matrix->working.is_16_bit() ? matrix->working : Tensor();
    stream_.run(
        ops::LimitColumns{Tensor(parameters_.master(matrix->range)).with_columns(depth * columns),
                          {},
                          depth,
                          columns,
                          limit,
                          working.with_columns(depth * columns)});
  }
}

StateDict Optimizer::state_dict() const {
  const std::vector<std::string> names = settings_.state_names(parameters_);
  StateDict state;
  for (size_t i = 0; i < names.size(); ++i) {
    for (const Parameter* parameter : parameters_.all()) {
      if (parameter->is_frozen || (i == 1 && muon_ && Muon::takes(*parameter))) continue;
      state.push_back(parameters_.entry_for(*parameter, "optimizer/" + names[i], state_[i].span(),
                                            i == 0 ? parameters_.held() : elementwise_));
    }
  }
  return state;
}

}  // namespace lockstep
