#include "src/monitor/scores.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "ops/base/error.h"

namespace lockstep {
namespace {

const char* second_name(Metric metric) { return metric == Metric::kRmse ? "mae" : "top5_accuracy"; }

}  // namespace

Scores Scores::of(const Task& task, const LossTotals& totals, Index samples) {
  const Metric metric = task.metric();
  const double score = totals.score / static_cast<double>(samples);
  const double loss = totals.loss / static_cast<double>(samples);
  return {metric, samples, loss,
          metric == Metric::kPerplexity ? std::exp(loss)
          : metric == Metric::kRmse     ? std::sqrt(score)
                                        : score,
          task.has_many_classes() || metric == Metric::kRmse
              ? std::optional(totals.second_score / static_cast<double>(samples))
              : std::nullopt};
}

const char* Scores::score_name() const {
  return metric == Metric::kPerplexity ? "perplexity"
         : metric == Metric::kRmse     ? "rmse"
                                       : "accuracy";
}

std::string Scores::describe() const {
  std::string text =
      fmt::format("loss {}  {} {}", format_score(loss), score_name(), format_score(score));
  if (second_score)
    text += fmt::format("  {} {}", second_name(metric), format_score(*second_score));
  if (by_class) text += "  macro_f1 " + format_score(by_class->macro_f1());
  if (by_class && by_class->auc) text += "  auc " + format_score(*by_class->auc);
  for (const OfTarget& target : targets)
    text += fmt::format("  ({}: rmse {}, mae {})", printable(target.name),
                        format_score(target.rmse), format_score(target.mae));
  return text;
}

nlohmann::ordered_json Scores::to_json() const {
  nlohmann::ordered_json json{{"loss", loss}, {score_name(), score}};
  if (second_score) json[second_name(metric)] = *second_score;
  for (const OfTarget& target : targets)
    json["targets"][target.name] = {{"rmse", target.rmse}, {"mae", target.mae}};
  if (by_class) json["macro_f1"] = by_class->macro_f1();
  if (by_class && by_class->auc) json["auc"] = *by_class->auc;
  json["samples"] = samples;
  return json;
}

nlohmann::ordered_json Scores::to_detailed_json() const {
  nlohmann::ordered_json json = to_json();
  if (by_class) by_class->add_details_to(json);
  return json;
}

}  // namespace lockstep
