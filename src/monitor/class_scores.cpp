#include "src/monitor/class_scores.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ops/base/text.h"

namespace lockstep {
namespace {

double ratio_or_zero(Index part, Index whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

}  // namespace

double ClassScores::OfClass::precision() const { return ratio_or_zero(right, predicted); }
double ClassScores::OfClass::recall() const { return ratio_or_zero(right, samples); }
double ClassScores::OfClass::f1() const { return ratio_or_zero(2 * right, samples + predicted); }

double ClassScores::macro_f1() const {
  double sum = 0;
  double count = 0;
  for (const OfClass& own : classes) {
    sum += own.f1();
    count += own.samples + own.predicted > 0 ? 1 : 0;
  }
  return sum / count;
}

std::string ClassScores::tables() const {
  size_t width = 5;
  for (const std::string& name : names) width = std::max(width, printable(name).size());
  std::string text = fmt::format("{:<{}}  precision  recall      f1  samples", "class", width);
  for (size_t i = 0; i < classes.size(); ++i) {
    const OfClass& own = classes[i];
    text += fmt::format("\n{:<{}}  {:9.4f}  {:6.4f}  {:6.4f}  {:>7}", printable(names[i]), width,
                        own.precision(), own.recall(), own.f1(), own.samples);
  }
  if (confusion.empty()) return text;
  const size_t cell = 1 + std::max<size_t>(3, std::to_string(std::ranges::max(confusion)).size());
  text += fmt::format(
      "\n\nconfusion matrix: a row for each true class, a column for each prediction\n{:<{}}", "",
      width);
  for (const std::string& name : names) text += fmt::format(" {0:>{1}.{1}}", printable(name), cell);
  for (size_t i = 0; i < confusion.size(); ++i) {
    if (i % names.size() == 0)
      text += fmt::format("\n{:<{}}", printable(names[i / names.size()]), width);
    text += fmt::format(" {:>{}}", confusion[i], cell);
  }
  return text;
}

void ClassScores::add_details_to(nlohmann::ordered_json& json) const {
  for (size_t i = 0; i < classes.size(); ++i) {
    const OfClass& own = classes[i];
    json["classes"].push_back({{"name", names[i]},
                               {"precision", own.precision()},
                               {"recall", own.recall()},
                               {"f1", own.f1()},
                               {"samples", own.samples}});
    if (confusion.empty()) continue;
    const auto row = std::span(confusion).subspan(i * classes.size(), classes.size());
    json["confusion"].push_back(std::vector(row.begin(), row.end()));
  }
}

}  // namespace lockstep
