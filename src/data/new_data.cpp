#include "src/data/new_data.h"

#include "src/data/array_dataset.h"
#include "src/data/data_kind.h"
#include "src/data/examples/example_dataset.h"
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

std::unique_ptr<Dataset> read_new_text(const DataFiles& files, const ReadSettings& settings,
                                       Task& task, bool fits_context) {
  if (!files.labels.empty()) refuse("--labels is not for a language model.");
  const auto text = std::make_shared<Corpus>(
      files.inputs, TextSettings{.format = settings.text, .threads = settings.threads},
      task.vocabulary, files.examples.get());
  check_flags_suit(settings.flags, text->kinds(), files.inputs);
  const std::vector whole{Range{0, text->size()}};
  if (!text->has_examples() && !settings.keeps_documents_apart)
    return std::make_unique<TextDataset>(text, whole, task);
  task.check_can_pack();
  if (fits_context) task.set_context(context_for({text.get()}, task));
  return std::make_unique<ExampleDataset>(text, whole, task, settings.pads);
}

std::unique_ptr<Dataset> read_new_data(const DataFiles& files, const ReadSettings& settings,
                                       const Task& task, bool scored) {
  const auto check_flags = [&](unsigned kinds) {
    check_flags_suit(settings.flags, kinds, files.inputs);
  };
  if (files.pictures) {
    if (!files.labels.empty())
      refuse("--labels is not for pictures: their subfolders name the classes.");
    check_flags(kPictureData);
    auto pictures = std::make_unique<PictureDataset>(files, scored);
    pictures->serve(task);
    return pictures;
  }
  if (task.schema && !files.labels.empty())
    refuse("--labels is not for a model that was trained on a table.");
  if (task.schema || (files.labels.empty() && !io::holds_arrays(files.inputs))) {
    check_flags(kTableData);
    return read_new_table(files.inputs, settings.tables, task, scored);
  }
  if (scored && files.labels.empty()) refuse("--labels is needed.");
  check_flags(kArrayData);
  auto samples = std::make_unique<ArrayDataset>(files.inputs, files.labels, task.loss, task.arrays,
                                                task.input);
  samples->serve(task);
  return samples;
}

}  // namespace lockstep
