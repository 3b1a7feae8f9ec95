#include "src/data/training/readers.h"

namespace lockstep {

Index check_output(const Model& model, const Task& task, const std::string& labels) {
  const Shape& shape = model.output_shape();
  const Index outputs = size_of(shape);
  if (shape.back() != outputs && (task.loss == LossKind::kSoftmax || outputs != task.outputs)) {
    refuse(
        "--model does not fit the data: it turns a sample of shape {} into {}, and {} needs [{}]. "
        "dense acts on the last axis only: put flatten before it.",
        format_shape(task.input), format_shape(shape), labels, task.outputs);
  }
  return outputs;
}

std::string_view advice_on_outputs(const DataRequest& request) {
  return request.inherited && request.inherited->keeps_outputs
             ? (is_regression(request.loss)
                    ? "If the labels are its classes, give --loss softmax. For other outputs than "
                      "those of --init, add --replace-last."
                    : "For other outputs than those of --init, add --replace-last.")
             : "End the model with dense(outputs).";
}

std::vector<const io::Array*> TrainData::arrays() const {
  std::vector<const io::Array*> all;
  for (const Dataset* data : {train.get(), valid.get(), test.get()}) {
    if (data != nullptr) std::ranges::copy(data->arrays(), std::back_inserter(all));
  }
  return all;
}

Model read_data(const DataRequest& request, TrainData& data) {
  const DataSettings& files = request.files;
  const auto* tables = std::get_if<TableSettings>(&files.kind);
  const auto* corpus = std::get_if<CorpusSettings>(&files.kind);
  if (request.inherited && request.inherited->task.schema && tables == nullptr)
    refuse("the model of --init was trained on a table, and takes no other data. Give --target.");
  if (request.inherited && request.inherited->task.vocabulary && corpus == nullptr)
    refuse("the model of --init was trained on a text, and takes no other data.");
  Model model =
      std::visit([&](const auto& own) { return read_data(request, own, data); }, files.kind);
  if (!files.test.inputs.empty() && corpus == nullptr) {
    const ReadSettings settings{tables != nullptr ? *tables : TableSettings(), {}, request.threads};
    data.test = read_new_data(files.test, settings, data.task, true);
    std::ranges::copy(data.test->findings, std::back_inserter(data.findings));
    if (const auto* samples = dynamic_cast<const SampleFile*>(data.test.get()))
      find_trained_samples(request, *samples, "test", data);
  }
  return model;
}

}  // namespace lockstep
