#include "src/convert/onnx/export.h"

#include "src/convert/model_card.h"
#include "src/convert/onnx/parts.h"
#include "src/job/version.h"

namespace lockstep {

void export_onnx(const io::Checkpoint& checkpoint, const io::Path& out) {
  constexpr Index kMostParameters = 500'000'000;  // A protobuf ends at 2 GiB.
  constexpr Index kIrVersion = 8;
  const SavedModel saved = SavedModel::read_from(checkpoint);
  if (saved.task.vocabulary)
    refuse(
        "--format onnx is for models of tables, arrays and pictures, and {} is a language model. "
        "Use --format huggingface or safetensors.",
        checkpoint.name);
  if (const Index count = saved.model().parameters().count(); count > kMostParameters)
    refuse("an ONNX file holds up to {}, and the model has {}.",
           count_of(kMostParameters, "parameter"), with_commas(count));
  onnx::ModelProto model;
  model.set_ir_version(kIrVersion);
  model.set_producer_name("lockstep");
  model.set_producer_version(version());
  model.add_opset_import()->set_version(onnx_export::kOpset);
  onnx::OperatorSetIdProto& for_labels = *model.add_opset_import();
  for_labels.set_domain(onnx_export::kMlDomain);
  for_labels.set_version(2);
  for (const auto& [key, value] : model_card(saved, true)) {
    onnx::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  model.mutable_graph()->set_name("lockstep");
  onnx_export::GraphBuilder graph(*model.mutable_graph());
  const onnx_export::Value input = onnx_export::add_input(graph, saved.task);
  onnx_export::add_outputs(graph, saved.task,
                           onnx_export::add_layers(graph, saved, checkpoint, input));
  io::replace_file(out, model.SerializeAsString());
}

}  // namespace lockstep
