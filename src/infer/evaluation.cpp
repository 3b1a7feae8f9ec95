#include "src/infer/evaluation.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace lockstep {

namespace {

const char* second_name(Metric metric) { return metric == Metric::kRmse ? "mae" : "top5_accuracy"; }

// Adds each column's squared and absolute errors to two of the sums.
void add_errors(Stream& stream, ConstTensor outputs, ConstTensor targets, std::span<double> sums) {
  const std::vector<float> found = read_back(stream, outputs);
  const std::vector<float> wanted = read_back(stream, targets);
  for (size_t i = 0; i < found.size(); ++i) {
    const double error = found[i] - wanted[i];
    sums[2 * i % sums.size()] += error * error;
    sums[2 * i % sums.size() + 1] += std::abs(error);
  }
}

// Each rank has an equal run of values for each of its turns. Adds them up in the order of the
// blocks.
template <class T>
std::vector<T> sum_in_order(const World& world, const std::vector<T>& mine, Index blocks) {
  const Index turns = ceil_div(blocks, world.size());
  std::vector<T> all(mine.size() * world.size());
  world.gather_bytes(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  std::vector<T> sums(mine.size() / turns);
  for (Index number = 0; number < blocks; ++number) {
    const Index start = (number % world.size() * turns + number / world.size()) * std::ssize(sums);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += all[start + i];
  }
  return sums;
}

// Each stream starts with no memory, which costs a little, so they are few and long.
Index streams_of(const Task& task, const Dataset& data) {
  return task.streams ? std::clamp<Index>(data.size() / 64, 1, 256) : 0;
}

}  // namespace

std::set<PassShape> evaluation_passes(const Task& task, const Dataset& data, Index block) {
  const Index round = task.streams ? streams_of(task, data) : data.size();
  return {{std::min(block, round)}, {(round - 1) % block + 1}};
}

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
  json["samples"] = samples;
  return json;
}

Scores evaluate(const World& world, Replica& replica, const Dataset& data, Index block) {
  const Index streams = streams_of(replica.task, data);
  const Index round = streams > 0 ? streams : data.size();
  const Index blocks = ceil_div(round, block);
  const Index turns = ceil_div(blocks, world.size());
  Stream& stream = *replica.stream;
  const Buffer<LossTotals> totals(replica.device, turns);
  stream.zero(totals.span());
  const Index targets = replica.loss.units.size() > 1 ? replica.task.outputs : 0;
  std::vector<double> errors(turns * 2 * targets);
  const auto score_block = [&](Index number) {
    for (Index start = 0; start + number * block < data.size(); start += round) {
      const Range places{start + number * block,
                         std::min(data.size(), start + std::min(round, (number + 1) * block))};
      const Batch batch = replica.loader.fetch({&data, std::nullopt, places, streams});
      const ConstTensor outputs = replica.model.forward({.stream = stream,
                                                         .samples = batch.samples,
                                                         .tokens = batch.tokens,
                                                         .continues = start > 0},
                                                        batch.inputs);
      replica.loss.add(stream, batch, outputs, &totals.span()[number / world.size()]);
      if (targets > 0)
        add_errors(stream, outputs, batch.targets,
                   std::span(errors).subspan(number / world.size() * 2 * targets, 2 * targets));
    }
  };
  std::vector<LossTotals> mine;
  world.while_busy([&] {
    for (Index number = world.rank(); number < blocks; number += world.size()) score_block(number);
    mine = read_back(stream, totals.span());
  });

  Scores scores = Scores::of(replica.task, sum_in_order(world, mine, blocks).front(),
                             Selection{&data, {}, {0, data.size()}, streams}.weight());
  if (targets > 0) errors = sum_in_order(world, errors, blocks);
  for (Index i = 0; i < targets; ++i) {
    const Column& column = replica.task.schema->targets[i];
    const auto count = static_cast<double>(scores.samples);
    scores.targets.push_back({column.name, column.deviation * std::sqrt(errors[2 * i] / count),
                              column.deviation * errors[2 * i + 1] / count});
  }
  return scores;
}

}  // namespace lockstep
