// What comes before the first layer and after the last.
#include <cmath>

#include "src/convert/onnx/parts.h"

namespace lockstep::onnx_export {
namespace {

// In fp32 such a column, a date for one, would lose the digits in which its values differ.
bool needs_double(const Column& column) {
  return !column.is_text && std::abs(column.mean) > 100 * column.deviation;
}

Shape numbers_below(Index count) {
  Shape numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// The place of each text in the list, or -1.
Value place_in(GraphBuilder& graph, const Value& texts, const Strings& list) {
  return graph.op("LabelEncoder", {texts},
                  {{"keys_strings", list},
                   {"values_int64s", numbers_below(std::ssize(list))},
                   {"default_int64", Index{-1}}});
}

// A NaN stands for an empty cell, and takes the mean.
Value standardized(GraphBuilder& graph, const Value& numbers, std::span<const Column> columns) {
  std::vector<double> means;
  std::vector<double> deviations;
  for (const Column& column : columns) {
    means.push_back(column.mean);
    deviations.push_back(column.deviation);
  }
  const Value read = graph.cast(numbers, kDouble);
  const Value centred = graph.op("Sub", {read, graph.doubles(means)});
  const Value scaled = graph.cast(graph.op("Div", {centred, graph.doubles(deviations)}), kFloat);
  Value filled = graph.op("Where", {graph.op("IsNaN", {scaled}), graph.scalar(0), scaled});
  // A runtime reads the text 2024-06-01 as 2024, and must not predict from so many seconds.
  std::vector<double> least;
  for (const Column& column : columns)
    least.push_back(column.format.is_date && std::abs(column.mean) > 1e7 ? 1e4 : 0);
  if (std::ranges::max(least) == 0) return filled;
  const Value is_year = graph.op("Less", {graph.op("Abs", {read}), graph.doubles(least)});
  const Value lookup =
      graph.cast(is_year, kInt64);  // Index 1 is out of range, which fails the run.
  graph.scope = "a date must be given in seconds";
  const Value zeros = graph.op("Gather", {graph.floats(std::array{0.0F}, {1}), lookup});
  graph.scope = "input";
  return graph.op("Add", {filled, zeros});
}

Value table_input(GraphBuilder& graph, std::span<const Column> columns) {
  const Shape shape{std::ssize(columns)};
  if (std::ranges::none_of(columns, &Column::is_text)) {
    const Type type = std::ranges::any_of(columns, needs_double) ? kDouble : kFloat;
    return standardized(graph, graph.input("input", type, shape), columns);
  }
  const Value cells = graph.input("input", kString, shape);
  std::vector<Value> parts;
  for (auto first = columns.begin(), last = first; first != columns.end(); first = last) {
    last =
        first->is_text ? first + 1 : std::ranges::find_if(first, columns.end(), &Column::is_text);
    const Value own = graph.slice(cells, 1, {first - columns.begin(), last - columns.begin()});
    if (first->is_text) {
      const Value hot = graph.op("Equal", {place_in(graph, own, first->categories),
                                           graph.ints(numbers_below(first->width()))});
      parts.push_back(graph.cast(hot, kFloat));
      continue;
    }
    const Value mark = place_in(graph, own, {"", "NA", "N/A", "n/a", "null", "NULL", "None", "?"});
    const Value is_empty = graph.op("Greater", {mark, graph.scalar(-1, kInt64)});
    parts.push_back(
        standardized(graph, graph.op("Where", {is_empty, graph.text("NaN"), own}), {first, last}));
  }
  return graph.op("Concat", parts, {{"axis", Index{1}}});
}

Value array_input(GraphBuilder& graph, const Task& task) {
  Shape shape = task.input;
  if (task.crops) shape[0] = shape[1] = 0;
  if (task.channels_first) std::rotate(shape.begin(), shape.end() - 1, shape.end());
  const bool has_bytes = task.byte_scale == ByteScale::kDivided;
  Value values = graph.cast(
      graph.input("input", has_bytes ? onnx::TensorProto::UINT8 : kFloat, shape), kFloat);
  if (task.channels_first) values = graph.transpose(values, {0, 2, 3, 1});
  if (!task.crops) return values;
  for (const Index axis : {1, 2}) {
    const Value size = graph.ints({task.input[axis - 1]});
    const Value start =
        graph.op("Div", {graph.op("Sub", {graph.length_of(values, axis), size}), graph.ints({2})});
    values = graph.op("Slice", {values, start, graph.op("Add", {start, size}), graph.ints({axis})});
  }
  return graph.reshape(values, task.input);
}

void add_regression(GraphBuilder& graph, const Task& task, const Value& outputs) {
  if (!task.schema) return graph.output("values", outputs, kFloat, {task.outputs});
  std::vector<double> means;
  std::vector<double> deviations;
  for (const Column& target : task.schema->targets) {
    means.push_back(target.mean);
    deviations.push_back(target.deviation);
  }
  const Value scaled = graph.op("Mul", {graph.cast(outputs, kDouble), graph.doubles(deviations)});
  const Type type = std::ranges::any_of(task.schema->targets, needs_double) ? kDouble : kFloat;
  graph.output("values", graph.cast(graph.op("Add", {scaled, graph.doubles(means)}), type), type,
               {task.outputs});
}

}  // namespace

Value add_input(GraphBuilder& graph, const Task& task) {
  if (task.schema) return table_input(graph, task.schema->features);
  if (task.ids > 0) return graph.input("input", kInt64, task.input);
  Value values = task.classes.empty() ? array_input(graph, task) : add_picture_input(graph, task);
  if (task.byte_scale == ByteScale::kDivided) values = graph.op("Div", {values, graph.scalar(255)});
  const Normalization& own = task.normalization;
  if (own.mean.empty()) return values;
  const Shape shape{std::ssize(own.mean)};
  return graph.op("Div", {graph.op("Sub", {values, graph.floats(own.mean, shape)}),
                          graph.floats(own.deviation, shape)});
}

void add_outputs(GraphBuilder& graph, const Task& task, const Value& last) {
  graph.scope = "output";
  Value outputs = graph.reshape(last, {task.outputs});
  if (is_regression(task.loss)) return add_regression(graph, task, outputs);
  if (task.has_two_classes())
    outputs = graph.op("Concat", {graph.op("Neg", {outputs}), outputs}, {{"axis", Index{1}}});
  const Value shares = graph.op(task.loss == LossKind::kSoftmax ? "Softmax" : "Sigmoid", {outputs});
  graph.output("probabilities", shares, kFloat, {task.has_two_classes() ? 2 : task.outputs});
  if (task.loss != LossKind::kSoftmax && !task.has_two_classes()) return;
  const Strings names = task.class_names();
  const Value best = graph.op("ArgMax", {shares}, {{"axis", Index{1}}, {"keepdims", Index{0}}});
  graph.output(
      "class",
      graph.op("LabelEncoder", {best},
               {{"keys_int64s", numbers_below(std::ssize(names))}, {"values_strings", names}}),
      kString, {});
}

}  // namespace lockstep::onnx_export
