#include "src/optim/rate_schedule.h"

#include <cmath>
#include <numbers>

#include "ops/base/error.h"
#include "src/job/flag_value.h"

namespace lockstep {
namespace {

using Decay = RateSchedule::Decay;

constexpr std::array<Named<Decay>, 4> kDecays{{{"constant", Decay::kNone},
                                               {"cosine", Decay::kCosine},
                                               {"linear", Decay::kLinear},
                                               {"wsd", Decay::kWarmupStableDecay}}};

}  // namespace

void RateSchedule::parse(const std::string& text) {
  from_epoch.clear();
  const bool is_list = text.find(':') != std::string::npos;
  decay = is_list ? Decay::kNone : value_in(kDecays, text);
  if (!is_list) return;
  for (const std::string& item : split(text, ',')) {
    const std::vector<std::string> halves = split(item, ':');
    if (halves.size() != 2) refuse(R"("{}" is not of the form EPOCH:LR.)", printable(item));
    const Index epoch = cli::parse_whole(trim(halves[0]), 1);
    if (!from_epoch.emplace(epoch, cli::parse_number(trim(halves[1]), cli::kNotNegative)).second) {
      refuse("epoch {} has two rates.", epoch);
    }
  }
}

std::string RateSchedule::show() const {
  if (from_epoch.empty()) return std::string(name_in(kDecays, decay));
  std::vector<std::string> items;
  items.reserve(from_epoch.size());
  for (const auto& [epoch, rate] : from_epoch) items.push_back(fmt::format("{}:{}", epoch, rate));
  return join(items, ",");
}

double RateSchedule::rate(double base, Index steps_done, Index total_steps, Index epoch) const {
  if (const auto later = from_epoch.upper_bound(epoch); later != from_epoch.begin()) {
    base = std::prev(later)->second;
  }
  if (steps_done < warmup)
    return base * static_cast<double>(steps_done + 1) / static_cast<double>(warmup);
  // wsd cools down over the last fifth, as Hagele et al. advise (arXiv 2405.18392).
  const Index start = decay == Decay::kWarmupStableDecay
                          ? std::max(warmup, total_steps - ceil_div(total_steps, 5))
                          : warmup;
  if (!decays() || steps_done < start) return base;
  const double progress =
      static_cast<double>(steps_done - start) / static_cast<double>(total_steps - start);
  const double left =
      decay == Decay::kCosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
  return floor.value_or(0) + (base - floor.value_or(0)) * left;
}

}  // namespace lockstep
