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
  const Value centred = graph.op("Sub", {graph.cast(numbers, kDouble), graph.doubles(means)});
  const Value scaled = graph.cast(graph.op("Div", {centred, graph.doubles(deviations)}), kFloat);
  return graph.op("Where", {graph.op("IsNaN", {scaled}), graph.scalar(0), scaled});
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
    const Value is_empty = graph.op("Equal", {place_in(graph, own, {""}), graph.scalar(0, kInt64)});
    parts.push_back(
        standardized(graph, graph.op("Where", {is_empty, graph.text("NaN"), own}), {first, last}));
  }
  return graph.op("Concat", parts, {{"axis", Index{1}}});
}

Value length_of(GraphBuilder& graph, const Value& images, Index axis) {
  return graph.op("Gather",
                  {graph.op("Shape", {images}), graph.scalar(static_cast<double>(axis), kInt64)});
}

// The weights of src/data/resize.cpp for one axis, as a matrix [inputs, outputs].
Value resize_weights(GraphBuilder& graph, const Value& inputs, Index outputs, const Value& scale) {
  const auto number = [&](double value) { return graph.scalar(value, kDouble); };
  const auto op = [&](const char* kind, const Value& one, const Value& other) {
    return graph.op(kind, {one, other});
  };
  std::vector<double> offsets(outputs);
  std::iota(offsets.begin(), offsets.end(), 0.5 - 0.5 * static_cast<double>(outputs));
  const Value centres =
      op("Add", op("Mul", graph.doubles(offsets), scale), op("Mul", inputs, number(0.5)));
  const Value pixels =
      op("Unsqueeze", graph.op("Range", {number(0.5), inputs, number(1)}), graph.ints({1}));
  const Value distances =
      op("Div", graph.op("Abs", {op("Sub", pixels, centres)}), op("Max", scale, number(1)));
  const Value triangle = op("Max", op("Sub", number(1), distances), number(0));
  const Value total = op("ReduceSum", triangle, graph.ints({0}));
  const auto rounded_sum = [&](Index is_exclusive) {
    const Value sum =
        graph.op("CumSum", {triangle, graph.scalar(0, kInt64)}, {{"exclusive", is_exclusive}});
    return graph.op("Round", {op("Mul", op("Div", sum, total), number(32768))});
  };
  return graph.cast(op("Div", op("Sub", rounded_sum(0), rounded_sum(1)), number(32768)), kFloat);
}

// Pictures of any size are scaled and cut as `predict` does it. All sums are exact in fp32.
Value picture_input(GraphBuilder& graph, const Task& task) {
  const Index channels = task.input.size() > 2 ? task.input[2] : 1;
  const Value pictures = graph.input("input", onnx::TensorProto::UINT8, {0, 0, channels});
  std::array<Value, 2> lengths;
  std::vector<Value> ratios;
  for (const Index axis : {0, 1}) {
    lengths[axis] = graph.cast(length_of(graph, pictures, axis + 1), kDouble);
    const Value wanted = graph.scalar(static_cast<double>(task.input[axis]), kDouble);
    ratios.push_back(graph.op("Div", {lengths[axis], wanted}));
  }
  const Value scale =
      graph.op("Mul", {graph.op("Min", ratios), graph.scalar(task.centre_share, kDouble)});
  Value values = graph.cast(pictures, kFloat);
  for (const Index axis : {0, 1}) {  // The axis that is scaled comes last.
    const Value turned = graph.transpose(values, axis == 0 ? Shape{0, 3, 2, 1} : Shape{0, 1, 3, 2});
    const Value sums =
        graph.op("MatMul", {turned, resize_weights(graph, lengths[axis], task.input[axis], scale)});
    values = graph.op("Floor", {graph.op("Add", {sums, graph.scalar(0.5)})});
  }
  return graph.reshape(graph.transpose(values, {0, 2, 3, 1}), task.input);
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
        graph.op("Div", {graph.op("Sub", {length_of(graph, values, axis), size}), graph.ints({2})});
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
  Value values = task.classes.empty() ? array_input(graph, task) : picture_input(graph, task);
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
