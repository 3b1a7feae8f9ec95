#include "src/optim/rate_schedule.h"

#include <cmath>
#include <numbers>

#include "ops/base/error.h"
#include "src/job/flag_value.h"

namespace lockstep {

void RateSchedule::parse(const std::string& text) {
  cosine = text == "cosine";
  from_epoch.clear();
  if (cosine || text == "constant") return;
  if (text.find(':') == std::string::npos) {
    refuse_name(text, std::vector<std::string>{"constant", "cosine", "EPOCH:LR,..."});
  }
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
  if (from_epoch.empty()) return cosine ? "cosine" : "constant";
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
  if (!cosine) return base;
  const double progress =
      static_cast<double>(steps_done - warmup) / static_cast<double>(total_steps - warmup);
  return base * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace lockstep
