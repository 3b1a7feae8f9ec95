#include "src/evaluation.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace lockstep {

Scores Scores::of(Metric metric, const LossTotals& totals, Index samples) {
  const double score = totals.score / static_cast<double>(samples);
  const double loss = totals.loss / static_cast<double>(samples);
  return {metric, samples, loss,
          metric == Metric::kPerplexity ? std::exp(loss)
          : metric == Metric::kRmse     ? std::sqrt(score)
                                        : score};
}

const char* Scores::score_name() const {
  return metric == Metric::kPerplexity ? "perplexity"
         : metric == Metric::kRmse     ? "rmse"
                                       : "accuracy";
}

std::string Scores::describe() const {
  return fmt::format("loss {:#.4g}  {} {:#.4g}", loss, score_name(), score);
}

nlohmann::ordered_json Scores::to_json() const {
  return {{"loss", loss}, {score_name(), score}, {"samples", samples}};
}

Scores evaluate(const World& world, Replica& replica, const Dataset& data, Index block) {
  // Each stream starts with no memory, which costs a little, so they are few and long.
  const Index streams = replica.task.streams ? std::clamp<Index>(data.size() / 64, 1, 256) : 0;
  const Index round = streams > 0 ? streams : data.size();
  const Index blocks = ceil_div(round, block);
  const Index turns = ceil_div(blocks, world.size());
  Stream& stream = *replica.stream;
  const Buffer<LossTotals> totals(replica.device, turns);
  stream.zero(totals.span());
  const auto score_block = [&](Index number) {
    for (Index start = 0; start + number * block < data.size(); start += round) {
      const Range places{start + number * block,
                         std::min(data.size(), start + std::min(round, (number + 1) * block))};
      const Batch batch = replica.loader.fetch({&data, std::nullopt, places, streams});
      const ConstFloats outputs = replica.model.forward({.stream = stream,
                                                         .samples = batch.samples,
                                                         .tokens = batch.tokens,
                                                         .continues = start > 0},
                                                        batch.inputs);
      replica.loss.add(stream, batch, outputs, &totals.span()[number / world.size()]);
    }
  };
  std::vector<LossTotals> mine;
  world.while_busy([&] {
    for (Index number = world.rank(); number < blocks; number += world.size()) score_block(number);
    mine = read_back(stream, totals.span());
  });

  std::vector<LossTotals> all(turns * world.size());
  world.gather_bytes(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  LossTotals sum;
  for (Index number = 0; number < blocks; ++number) {
    sum += all[number % world.size() * turns + number / world.size()];
  }
  return Scores::of(replica.task.metric(), sum,
                    Selection{&data, {}, {0, data.size()}, streams}.weight());
}

}  // namespace lockstep
