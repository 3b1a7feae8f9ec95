#include "src/infer/evaluation.h"

#include <cmath>

#include "src/infer/class_tally.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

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
std::vector<T> sum_in_order(const Job& job, const std::vector<T>& mine, Index blocks) {
  const Index turns = ceil_div(blocks, job.size());
  std::vector<T> all(mine.size() * job.size());
  job.all_gather_bytes(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  std::vector<T> sums(mine.size() / turns);
  for (Index number = 0; number < blocks; ++number) {
    const Index start = (number % job.size() * turns + number / job.size()) * std::ssize(sums);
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
  std::set<PassShape> passes{{std::min(block, round)}, {(round - 1) % block + 1}};
  for (const Index length : data.planned_lengths()) passes.insert({.samples = 1, .length = length});
  return passes;
}

Scores evaluate(const Job& job, Replica& replica, const Dataset& data, Index block) {
  const Index streams = streams_of(replica.task, data);
  const Index round = streams > 0 ? streams : data.size();
  const Index blocks = ceil_div(round, block);
  const Index turns = ceil_div(blocks, job.size());
  Stream& stream = *replica.stream;
  const Buffer<LossTotals> totals(replica.device, turns);
  stream.zero(totals.span());
  const Index targets = replica.task.loss_settings().units.size() > 1 ? replica.task.outputs : 0;
  std::vector<double> errors(turns * 2 * targets);
  std::optional<ClassTally> tally;
  if (replica.task.classifies()) tally.emplace(replica.task);
  const auto score_block = [&](Index number) {
    for (Index start = 0; start + number * block < data.size(); start += round) {
      const Range indices{start + number * block,
                          std::min(data.size(), start + std::min(round, (number + 1) * block))};
      const Batch batch = replica.loader.fetch({&data, std::nullopt, indices, streams});
      Pass pass{
          .stream = stream, .totals = &totals.span()[number / job.size()], .continues = start > 0};
      pass.take(batch);
      const ConstTensor outputs = replica.model.forward(pass, batch.inputs);
      if (tally) tally->add(stream, batch, outputs);
      if (targets > 0)
        add_errors(stream, outputs, batch.targets,
                   std::span(errors).subspan(number / job.size() * 2 * targets, 2 * targets));
    }
  };
  replica.model.parameters().wait_for_weights(nullptr);  // Also on a rank that has no block.
  std::vector<LossTotals> mine;
  run_and_share_errors(job, [&] {
    for (Index number = job.rank(); number < blocks; number += job.size()) score_block(number);
    mine = read_back(stream, totals.span());
  });

  Scores scores = Scores::of(replica.task, sum_in_order(job, mine, blocks).front(),
                             Selection{&data, {}, {0, data.size()}, streams}.weight());
  if (tally) scores.by_class = tally->total(job);
  if (targets > 0) errors = sum_in_order(job, errors, blocks);
  for (Index i = 0; i < targets; ++i) {
    const Column& column = replica.task.schema->targets[i];
    const auto count = static_cast<double>(scores.samples);
    scores.targets.push_back({column.name, column.deviation * std::sqrt(errors[2 * i] / count),
                              column.deviation * errors[2 * i + 1] / count});
  }
  return scores;
}

}  // namespace lockstep
