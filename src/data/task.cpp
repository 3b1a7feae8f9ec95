#include "src/data/task.h"

#include "src/model/passes/causality.h"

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
  every_position = vocabulary && model.output_shape().size() > 1;
  is_transformer = every_position && model.is_transformer();
  streams =
      every_position && model.has("lstm") && !model.has("attention") && !model.has("positions");
  if (every_position && model.output_shape() != Shape{input.front(), model.output_shape().back()})
    refuse("--model does not fit the data: it turns {} into {}.", count_of(input.front(), "token"),
           format_shape(model.output_shape()));
  if (ids > 0 && schema) refuse("--model: embedding takes a text or an array of ids, not a table.");
  return model;
}

std::vector<std::string> Task::class_names() const {
  if (schema && schema->targets.front().is_text) return schema->targets.front().categories;
  std::vector<std::string> names = classes;
  while (std::ssize(names) < std::max<Index>(2, outputs))
    names.push_back(std::to_string(names.size()));
  return names;
}

LossSettings Task::loss_settings() const {
  LossSettings settings{loss, has_many_classes()};
  if (!schema || !is_regression(loss)) return settings;
  for (const Column& target : schema->targets)
    settings.units.push_back(static_cast<float>(target.deviation));
  return settings;
}

void Task::check_can_pack() const {
  if (!is_transformer)
    refuse(
        "examples, and documents that are kept apart, need a transformer that ends with "
        "dense(outputs).");
}

void Task::set_context(Index tokens) {
  if (pretrained && tokens > pretrained->longest_context)
    refuse("--context {} is more than the {} that this model was made for.", tokens,
           count_of(pretrained->longest_context, "position"));
  input = {tokens};
}

std::vector<std::string> Task::check_causality(const Model& model, bool was_trained) const {
  if (!every_position) return {};
  const Leaks leaks = find_leaks(model.graph());
  if (!leaks.values.empty() && was_trained) {
    return {
        fmt::format("{} lets this model see the tokens that it predicts, so its loss and "
                    "perplexity say nothing about it.",
                    leaks.values)};
  }
  if (!leaks.values.empty()) {
    refuse(
        "--model: {} would see the tokens that it is to predict, since it mixes later positions "
        "into earlier ones. Use layers that look only back, such as causal attention or lstm, or "
        "predict a single token after flatten.",
        leaks.values);
  }
  if (leaks.statistics.empty()) return {};
  return {fmt::format(
      "in training, the statistics of {} include later tokens, so the training loss may look "
      "better than it is. Validation is not affected. layernorm has no such leak.",
      leaks.statistics)};
}

}  // namespace lockstep
