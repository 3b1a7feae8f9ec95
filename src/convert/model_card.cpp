#include "src/convert/model_card.h"

#include <fmt/ranges.h>

#include "src/checkpoint/saved_json.h"

namespace lockstep {
namespace {

std::string on_table(const Schema& schema, bool is_whole) {
  if (!is_whole)
    return "The features in \"columns\", in their order. A number is (value - mean) / deviation, "
           "and 0 if it is missing. A date counts in seconds since 1970. A column with categories "
           "gives a value for each, of which at most one is 1. Its other keys are for Lockstep.";
  std::vector<std::string> names;
  for (const Column& column : schema.features) names.push_back(column.name);
  return fmt::format(
      "A row for each sample, with the unscaled columns {}. {} A date counts in seconds since "
      "1970.",
      join(names, ", "),
      std::ranges::any_of(schema.features, &Column::is_text)
          ? "All cells are strings: plain numbers with a decimal point, categories exactly as in "
            "\"columns\", or empty."
          : "NaN stands for an empty cell.");
}

std::string on_scaling(const Task& task) {
  const std::string filter = task.scaling.is_bicubic ? "BICUBIC" : "BILINEAR";
  if (task.scaling.way == Scaling::Way::kStretched)
    return " Resize an RGB picture to that height and width, with Pillow's " + filter + ".";
  if (const std::optional<Index> edge = task.scaled_edge())
    return fmt::format(
        " With Pillow's {}, resize an RGB picture's shorter side to {} and the other in "
        "proportion, "
        "rounded down. Take the centre, with an odd margin rounded {}.",
        filter, *edge, task.scaling.way == Scaling::Way::kTimm ? "to even" : "down");
  return fmt::format(
      " Of an RGB picture, take the largest central box that has those proportions{}. Resize that "
      "box with Pillow's {}, which gives the bytes to within 1.",
      task.centre_share < 1 ? fmt::format(", and shrink its sides to {} of that", task.centre_share)
                            : "",
      filter);
}

std::string on_inputs(const Task& task, bool is_whole) {
  if (task.schema) return on_table(*task.schema, is_whole);
  const std::string shape = format_shape(task.input);
  if (task.ids > 0) return fmt::format("Ids below {}, in samples of shape {}.", task.ids, shape);
  const bool are_pictures = !task.classes.empty();
  if (is_whole)
    return are_pictures
               ? "Upright pictures of any size, as bytes [batch, height, width, channels], "
                 "in RGB order."
               : fmt::format("Samples as they were in the training file, unscaled{}.",
                             task.crops ? ", and no smaller than " + shape : "");
  std::string text = fmt::format("Samples of shape {}, with any channels last.", shape);
  if (are_pictures) {
    text += on_scaling(task);
  } else if (task.crops) {
    text += " Take the centre of a larger one, with an odd margin rounded down.";
  }
  if (task.byte_scale == ByteScale::kDivided) text += " Divide bytes by 255.";
  if (!task.normalization.mean.empty())
    text += fmt::format(" Along the last axis, subtract [{}] and divide by [{}].",
                        fmt::join(task.normalization.mean, ", "),
                        fmt::join(task.normalization.deviation, ", "));
  return text;
}

std::string on_outputs(const Task& task, bool is_whole) {
  if (task.vocabulary) return "Logits of the next token.";
  if (is_regression(task.loss))
    return !task.schema ? "The targets' values."
           : is_whole   ? "The targets in \"columns\", in their own units."
                        : "The targets in \"columns\". Multiply by deviation, and add mean.";
  if (task.loss == LossKind::kSoftmax || (is_whole && task.has_two_classes()))
    return is_whole ? "The probabilities of \"classes\", and the name of the likeliest."
                    : "Logits, whose softmax gives the probabilities of \"classes\".";
  return is_whole ? "The probability of each target."
         : task.has_two_classes()
             ? "A logit, whose sigmoid is the probability of the second of \"classes\"."
             : "Logits, whose sigmoids are the probabilities of the targets.";
}

}  // namespace

std::map<std::string, std::string> model_card(const SavedModel& saved, bool is_whole) {
  const Task& task = saved.task;
  std::map<std::string, std::string> card{{"model", saved.settings.at("model")},
                                          {"inputs", on_inputs(task, is_whole)},
                                          {"outputs", on_outputs(task, is_whole)}};
  io::Checkpoint texts;
  saved.write_to(texts);
  if (task.schema) card["columns"] = texts.texts.at("columns");
  if (task.vocabulary && !task.vocabulary->tokenizer())
    card["vocabulary"] = texts.texts.at("vocabulary");
  if (!task.vocabulary && (task.loss == LossKind::kSoftmax || task.has_two_classes()))
    card["classes"] = Json(task.class_names()).dump(-1, ' ', false, Json::error_handler_t::replace);
  return card;
}

}  // namespace lockstep
