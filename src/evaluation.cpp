#include "src/evaluation.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace lockstep {

Scores Scores::of(LossKind kind, const LossTotals& totals, Index samples) {
  const double score = totals.score / static_cast<double>(samples);
  return {kind, samples, totals.loss / static_cast<double>(samples),
          is_regression(kind) ? std::sqrt(score) : score};
}

std::string Scores::describe() const {
  return fmt::format("loss {:#.4g}  {} {:#.4g}", loss, score_name(), score);
}

nlohmann::ordered_json Scores::to_json() const {
  return {{"loss", loss}, {score_name(), score}, {"samples", samples}};
}

Scores evaluate(const World& world, Replica& replica, const Dataset& data, Index block) {
  const Index blocks = ceil_div(data.size(), block);
  const Index turns = ceil_div(blocks, world.size());
  Stream& stream = *replica.stream;
  const Buffer<LossTotals> totals(replica.device, turns);
  stream.zero(totals.span());
  for (Index number = world.rank(); number < blocks; number += world.size()) {
    const Range places{number * block, std::min(data.size(), (number + 1) * block)};
    const Batch batch = replica.loader.fetch({&data, std::nullopt, places});
    const ConstFloats outputs = replica.model.forward({stream, batch.samples}, batch.inputs);
    replica.loss.add(stream, batch, outputs, &totals.span()[number / world.size()]);
  }
  std::vector<LossTotals> mine(turns);
  stream.copy(totals.span(), std::span(mine));
  stream.synchronize();

  std::vector<LossTotals> all(turns * world.size());
  world.gather_bytes(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  LossTotals sum;
  for (Index number = 0; number < blocks; ++number) {
    sum += all[number % world.size() * turns + number / world.size()];
  }
  return Scores::of(replica.task.loss, sum, data.size());
}

}  // namespace lockstep
