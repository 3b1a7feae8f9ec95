#include <cmath>

#include "io/predictions.h"
#include "src/data/schema.h"
#include "src/infer/outputs.h"
#include "src/infer/scoring.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

io::PredictionLayout layout_for(const Task& task, Index rows) {
  const bool has_classes = task.loss == LossKind::kSoftmax || task.has_two_classes();
  if (has_classes)
    return {rows, task.class_names(), task.schema ? task.schema->targets[0].name : "class"};
  io::PredictionLayout layout{rows};
  for (Index i = 0; i < task.outputs; ++i) {
    const Column* target = task.schema ? &task.schema->targets[i] : nullptr;
    layout.columns.push_back(target == nullptr ? fmt::format("output_{}", i)
                             : target->is_text
                                 ? fmt::format("{}_{}", target->name, target->categories.back())
                                 : target->name);
    layout.needs_double.push_back(target != nullptr && target->format.origin != 0);
  }
  return layout;
}

// The names of pictures, or the columns of a table that the user asks for.
std::vector<io::PredictionLayout::Kept> texts_to_keep(const Scoring& scoring,
                                                      const ScoringSettings& settings) {
  const io::Path& path = settings.files.inputs;
  std::vector<std::string> files = scoring.data->file_names();
  if (settings.kept_columns.empty())
    return files.empty() ? std::vector<io::PredictionLayout::Kept>()
                         : std::vector<io::PredictionLayout::Kept>{{"file", std::move(files)}};
  io::CsvFile file = open_table(path, settings.reading.tables, scoring.saved.task.schema.get());
  const std::vector<Index> columns = indices_of(file, settings.kept_columns, "keep-columns");
  std::vector<io::PredictionLayout::Kept> kept;
  for (std::vector<std::string>& cells : file.read_as_text(columns)) {
    if (std::ssize(cells) != scoring.data->size())
      fail("{} changed while it was read.", file.name());
    kept.push_back({file.dialect().names[columns[kept.size()]], std::move(cells)});
  }
  return kept;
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

void predict(const Job& job, const Scoring& scoring, const ScoringSettings& settings,
             const io::Path& out) {
  if (scoring.saved.task.vocabulary)
    throw SharedError(ExitStatus::kBadInput, "this is a language model. Use generate or eval.");
  io::PredictionLayout layout = layout_for(scoring.saved.task, scoring.data->size());
  std::unique_ptr<io::PredictionWriter> writer;
  run_on_leader(job, [&] {
    layout.kept = texts_to_keep(scoring, settings);
    if (!out.empty())
      io::check_output("--out", out, io::predictions_kind(),
                       {settings.checkpoint, settings.files.inputs});
    writer = io::write_predictions(out, layout);
  });
  const Index block = scoring.saved.evaluation_block;
  const Index width = std::ssize(layout.columns);
  std::vector<double> mine(std::min(block, layout.rows) * width);
  std::vector<double> all(mine.size() * job.size());
  for (Index first = 0; first < layout.rows; first += block * job.size()) {
    const Index begin = first + job.rank() * block;
    run_and_share_errors(job, [&] {
      predict_block(scoring, {begin, std::min(begin + block, layout.rows)}, width, mine);
    });
    job.all_gather_bytes(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
    run_on_leader(job, [&] {
      writer->add(std::span(all).first(std::min(block * job.size(), layout.rows - first) * width));
    });
  }
  scoring.check_unchanged(job);
  run_on_leader(job, [&] { writer->finish(); });
}

}  // namespace lockstep
