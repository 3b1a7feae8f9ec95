#include <cmath>

#include "io/predictions.h"
#include "src/infer/scoring.h"
#include "src/job/together.h"

namespace lockstep {
namespace {

// One logistic output for a column of two texts stands for both classes.
bool is_two_classes(const Task& task) {
  return task.loss == LossKind::kLogistic && task.outputs == 1 && task.schema &&
         task.schema->targets[0].width() == 2;
}

io::PredictionLayout layout_for(const Task& task, Index rows) {
  const bool has_classes = task.loss == LossKind::kSoftmax || is_two_classes(task);
  if (task.schema && has_classes)
    return {rows, task.schema->targets[0].categories, task.schema->targets[0].name};
  io::PredictionLayout layout{rows, {}, has_classes ? "class" : ""};
  for (Index i = 0; i < task.outputs; ++i) {
    const Column* target = task.schema ? &task.schema->targets[i] : nullptr;
    layout.columns.push_back(
        target == nullptr ? fmt::format("{}{}", has_classes ? "" : "output_", i)
        : target->is_text ? fmt::format("{}_{}", target->name, target->categories.back())
                          : target->name);
    layout.needs_double.push_back(target != nullptr && target->format.origin != 0);
  }
  return layout;
}

// Turns a sample's outputs into probabilities, or into the user's units.
void interpret(const Task& task, ConstFloats outputs, std::span<double> out) {
  if (task.loss == LossKind::kSoftmax) {
    const double largest = std::ranges::max(outputs);
    double total = 0;
    for (const double logit : outputs) total += std::exp(logit - largest);
    std::ranges::transform(outputs, out.begin(), [&](double logit) {
      return static_cast<float>(std::exp(logit - largest) / total);
    });
    return;
  }
  const auto sigmoid = [](double logit) { return static_cast<float>(1 / (1 + std::exp(-logit))); };
  if (is_two_classes(task))
    return void(
        std::ranges::copy(std::array{sigmoid(-outputs[0]), sigmoid(outputs[0])}, out.begin()));
  for (size_t i = 0; i < outputs.size(); ++i) {
    out[i] = task.loss == LossKind::kLogistic ? sigmoid(outputs[i])
             : !task.schema
                 ? outputs[i]
                 : outputs[i] * task.schema->targets[i].deviation + task.schema->targets[i].mean;
  }
}

void predict_block(const Scoring& scoring, Range samples, Index width, std::span<double> out) {
  if (samples.empty()) return;
  const Task& task = scoring.saved.task;
  const std::vector<float> outputs =
      read_back(*scoring.replica->stream, scoring.forward({scoring.data.get(), {}, samples}));
  for (Index i = 0; i < samples.size(); ++i) {
    const ConstFloats own = ConstFloats(outputs).subspan(i * task.outputs, task.outputs);
    if (!std::ranges::all_of(own, [](float value) { return std::isfinite(value); }))
      fail("the prediction for sample {} (counting from 0) is not finite.", samples.begin + i);
    interpret(task, own, out.subspan(i * width, width));
  }
}

}  // namespace

void predict(const Job& job, const Scoring& scoring, const io::Path& out,
             const std::vector<io::Path>& inputs) {
  if (scoring.saved.task.vocabulary)
    throw SharedError(ExitStatus::kBadInput, "this is a language model. Use generate or eval.");
  const io::PredictionLayout layout = layout_for(scoring.saved.task, scoring.data->size());
  std::unique_ptr<io::PredictionWriter> writer;
  by_leader(job, [&] {
    if (!out.empty()) io::check_output("--out", out, io::predictions_kind(layout), inputs);
    writer = io::write_predictions(out, layout);
  });
  const Index block = scoring.saved.evaluation_block;
  const Index width = std::ssize(layout.columns);
  std::vector<double> mine(std::min(block, layout.rows) * width);
  std::vector<double> all(mine.size() * job.size());
  for (Index first = 0; first < layout.rows; first += block * job.size()) {
    const Index begin = first + job.rank() * block;
    together(job, [&] {
      predict_block(scoring, {begin, std::min(begin + block, layout.rows)}, width, mine);
    });
    job.gather_bytes(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
    by_leader(job, [&] {
      writer->add(std::span(all).first(std::min(block * job.size(), layout.rows - first) * width));
    });
  }
  scoring.check_unchanged(job);
  by_leader(job, [&] { writer->finish(); });
}

}  // namespace lockstep
