// Scales and cuts pictures of any size as src/data/picture_dataset.cpp and resize.cpp do, to the
// same bytes. Each axis is a product with a matrix of weights that the graph works out.
#include "src/convert/onnx/parts.h"
#include "src/data/resize.h"

namespace lockstep::onnx_export {
namespace {

// A value in double precision, so that formulas read as such.
struct Formula {
  GraphBuilder* graph;
  Value value;

  Formula of(const char* kind) const { return {graph, graph->op(kind, {value})}; }
  Formula with(const char* kind, const Formula& other) const {
    return {graph, graph->op(kind, {value, other.value})};
  }
  Formula with(const char* kind, double other) const { return with(kind, number(other)); }
  Formula number(double constant) const { return {graph, graph->scalar(constant, kDouble)}; }
  Formula operator+(const auto& other) const { return with("Add", other); }
  Formula operator-(const auto& other) const { return with("Sub", other); }
  Formula operator*(const auto& other) const { return with("Mul", other); }
  Formula operator/(const auto& other) const { return with("Div", other); }
};

// Along one axis: where the cutout starts, and the pixels of the picture in one of the sample.
std::pair<Formula, Formula> placement(const Task& task, const std::array<Formula, 2>& whole,
                                      size_t axis) {
  const auto size = [&](size_t of_axis) { return static_cast<double>(task.input[of_axis]); };
  const Formula& own = whole[axis];
  if (task.scaling.way == Scaling::Way::kStretched) return {own.number(0), own / size(axis)};
  if (const std::optional<Index> edge = task.scaled_edge()) {
    const Formula scaled =
        (own * static_cast<double>(*edge) / whole[0].with("Min", whole[1])).of("Floor");
    const Formula margin =
        ((scaled - size(axis)) / 2).of(task.scaling.way == Scaling::Way::kTimm ? "Round" : "Floor");
    return {margin * own / scaled, own / scaled};
  }
  const Formula scale = (whole[0] / size(0)).with("Min", whole[1] / size(1)) * task.centre_share;
  return {(own - scale * size(axis)) / 2, scale};
}

Formula filter_at(const Formula& distance, bool is_bicubic) {
  if (!is_bicubic) return (distance.of("Neg") + 1).with("Max", 0);
  // Each of the two polynomials is 0 at the ends of its range, to which its argument is held.
  const Formula near = distance.with("Min", 1);
  const Formula far = distance.with("Max", 1).with("Min", 2);
  return (near * 1.5 - 2.5) * near * near + 1 + (((far - 5) * far + 8) * far - 4) * -0.5;
}

// As a matrix [inputs, outputs].
Formula resize_weights(const Task& task, const std::array<Formula, 2>& whole, size_t axis) {
  GraphBuilder& graph = *whole[axis].graph;
  const std::pair<Formula, Formula> place = placement(task, whole, axis);
  const Formula& scale = place.second;
  std::vector<double> middles(task.input[axis]);
  std::iota(middles.begin(), middles.end(), 0.5);
  const Formula centres = Formula{&graph, graph.doubles(middles)} * scale + place.first;
  const Formula first_axis{&graph, graph.ints({0})};
  const Value range =
      graph.op("Range", {scale.number(0.5).value, whole[axis].value, scale.number(1).value});
  const Formula pixels{&graph, graph.op("Unsqueeze", {range, graph.ints({1})})};
  const Formula weights =
      filter_at((pixels - centres).of("Abs") / scale.with("Max", 1), task.scaling.is_bicubic);
  const Formula total = weights.with("ReduceSum", first_axis);
  const double unit = 1 << (task.scaling.is_published() ? kPillowBits : kWeightBits);
  if (task.scaling.is_published()) return (weights / total * unit).of("Round") / unit;
  const auto rounded_sum = [&](Index is_exclusive) {
    const Formula sum{&graph, graph.op("CumSum", {weights.value, graph.scalar(0, kInt64)},
                                       {{"exclusive", is_exclusive}})};
    return (sum / total * unit).of("Round");
  };
  return (rounded_sum(0) - rounded_sum(1)) / unit;
}

}  // namespace

Value add_picture_input(GraphBuilder& graph, const Task& task) {
  const Index channels = task.input.size() > 2 ? task.input[2] : 1;
  const Value pictures = graph.input("input", onnx::TensorProto::UINT8, {0, 0, channels});
  const std::array whole{Formula{&graph, graph.cast(graph.length_of(pictures, 1), kDouble)},
                         Formula{&graph, graph.cast(graph.length_of(pictures, 2), kDouble)}};
  // The axis that is scaled comes last, and Pillow starts with the width.
  const size_t first = task.scaling.is_published() ? 1 : 0;
  Value values = graph.cast(pictures, kDouble);
  for (const size_t axis : {first, 1 - first}) {
    const Shape order = axis != first ? Shape{0, 1, 3, 2}
                        : axis == 0   ? Shape{0, 3, 2, 1}
                                      : Shape{0, 3, 1, 2};
    const Formula sums = Formula{&graph, graph.transpose(values, order)}.with(
        "MatMul", resize_weights(task, whole, axis));
    values = (sums + 0.5).of("Floor").with("Max", 0).with("Min", 255).value;
  }
  values = graph.transpose(values, first == 0 ? Shape{0, 2, 3, 1} : Shape{0, 3, 2, 1});
  return graph.reshape(graph.cast(values, kFloat), task.input);
}

}  // namespace lockstep::onnx_export
