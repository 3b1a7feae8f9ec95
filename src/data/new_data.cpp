#include "src/data/new_data.h"

#include "io/misplaced.h"
#include "src/data/array_dataset.h"
#include "src/data/picture_dataset.h"
#include "src/data/table_dataset.h"
#include "src/data/text_dataset.h"

namespace lockstep {
namespace {

std::unique_ptr<Dataset> read_new_table(const io::Path& path, const TableSettings& tables,
                                        const Task& task, bool scored) {
  io::CsvFile file = open_table(path, tables, task.schema.get());
  Schema schema = task.schema ? *task.schema : plain_columns(file, tables, task);
  if (!scored) schema.targets.clear();
  if (scored && schema.targets.empty())
    refuse("--target is needed: the model was not trained on a table.");
  auto rows = std::make_unique<TableDataset>(file, std::move(schema), tables, task.loss);
  rows->bind();
  if (scored && rows->task().outputs != task.outputs)
    refuse("--target names {}, and the model has {}.", count_of(rows->task().outputs, "column"),
           count_of(task.outputs, "output"));
  return rows;
}

}  // namespace

std::unique_ptr<Dataset> read_new_data(const DataFiles& files, const TableSettings& tables,
                                       const std::string& text_field, const Task& task, bool scored,
                                       int threads) {
  if (io::holds_pictures(files.inputs)) {
    if (!files.labels.empty())
      refuse("--labels is not for pictures: their subfolders name the classes.");
    auto pictures = std::make_unique<PictureDataset>(files.inputs, scored);
    pictures->serve(task);
    pictures->check_pictures(false, threads);
    return pictures;
  }
  if (task.vocabulary) {
    if (!files.labels.empty()) refuse("--labels is not for a language model.");
    const auto text = std::make_shared<Corpus>(
        files.inputs, TextSettings{.field = text_field, .threads = threads}, task.vocabulary);
    return std::make_unique<TextDataset>(text, Range{0, text->size()}, task);
  }
  if (task.schema && !files.labels.empty())
    refuse("--labels is not for a model that was trained on a table.");
  if (task.schema || (files.labels.empty() && !io::holds_arrays(files.inputs)))
    return read_new_table(files.inputs, tables, task, scored);
  if (scored && files.labels.empty()) refuse("--labels is needed.");
  auto samples =
      std::make_unique<ArrayDataset>(files.inputs, files.labels, task.loss, task.raw_values);
  samples->serve(task);
  return samples;
}

}  // namespace lockstep
