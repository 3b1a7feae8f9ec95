#pragma once

#include <onnx/onnx_pb.h>

#include <variant>

#include "src/model/parameters.h"

namespace lockstep::onnx_export {

using Value = std::string;  // The name of a tensor in the graph.
using Type = onnx::TensorProto::DataType;
using Strings = std::vector<std::string>;
using Attribute = std::pair<const char*, std::variant<Index, float, std::string, Shape, Strings>>;

constexpr Type kFloat = onnx::TensorProto::FLOAT;
constexpr Type kDouble = onnx::TensorProto::DOUBLE;
constexpr Type kInt64 = onnx::TensorProto::INT64;
constexpr Type kString = onnx::TensorProto::STRING;

constexpr Index kOpset = 17;
constexpr const char* kMlDomain = "ai.onnx.ml";

// Adds nodes and constants to a graph, and names what they give.
class GraphBuilder {
 public:
  explicit GraphBuilder(onnx::GraphProto& graph) : graph_(graph) {}

  // The shapes are a sample's. A size of 0 stands for any.
  Value input(const std::string& name, Type type, const Shape& shape);
  void output(const std::string& name, const Value& value, Type type, const Shape& shape);

  Value op(const std::string& kind, const std::vector<Value>& inputs,
           const std::vector<Attribute>& attributes = {});

  Value floats(ConstFloats values, const Shape& shape);
  Value doubles(std::span<const double> values);
  Value ints(const Shape& values);
  Value scalar(double value, Type type = kFloat);
  Value text(const std::string& value);

  Value cast(const Value& value, Type type) { return op("Cast", {value}, {{"to", Index{type}}}); }
  Value transpose(const Value& value, const Shape& axes) {
    return op("Transpose", {value}, {{"perm", axes}});
  }
  Value reshape(const Value& value, Shape of_sample);
  Value length_of(const Value& value, Index axis) {
    return op("Gather", {op("Shape", {value}), scalar(static_cast<double>(axis), kInt64)});
  }
  Value slice(const Value& value, Index axis, Range range) {
    return op("Slice", {value, ints({range.begin}), ints({range.end}), ints({axis})});
  }

  std::string scope = "input";  // The start of the names from here on, such as that of a layer.

 private:
  onnx::TensorProto& constant(Type type, const Shape& shape);

  onnx::GraphProto& graph_;
};

}  // namespace lockstep::onnx_export
