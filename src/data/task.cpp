#include "src/data/task.h"

namespace lockstep {

Index Schema::inputs() const {
  Index width = 0;
  for (const Column& column : features) width += column.width();
  return width;
}

Index Schema::outputs(LossKind loss) const {
  return loss == LossKind::kSoftmax && !targets.empty() ? targets.front().width()
                                                        : std::ssize(targets);
}

Model Task::build_model(const std::string& text) {
  Model model(text, input, outputs,
              vocabulary ? ConstIndices(vocabulary->counts()) : ConstIndices());
  ids = model.has("embedding") ? model.parameters().all().front()->shape.front() : 0;
  every_place = vocabulary && model.output_shape().size() > 1;
  streams = every_place && model.has("lstm") && !model.has("attention") && !model.has("positions");
  for (const Node& node : model.nodes()) {
    if (every_place && node.word() == "attention" && node.traits().reach == Reach::kSample)
      refuse("--model: {} would see the tokens that it is to predict. Make it causal.", node.name);
  }
  if (every_place && model.output_shape() != Shape{input.front(), model.output_shape().back()})
    refuse("--model does not fit the data: it turns {} into {}.", count_of(input.front(), "token"),
           format_shape(model.output_shape()));
  if (ids > 0 && schema) refuse("--model: embedding takes a text or an array of ids, not a table.");
  return model;
}

}  // namespace lockstep
