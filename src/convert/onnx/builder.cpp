#include "src/convert/onnx/builder.h"

namespace lockstep::onnx_export {
namespace {

void describe(onnx::ValueInfoProto& info, const std::string& name, Type type, const Shape& shape) {
  info.set_name(name);
  onnx::TypeProto::Tensor& tensor = *info.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(type);
  tensor.mutable_shape()->add_dim()->set_dim_param("batch");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    onnx::TensorShapeProto::Dimension& size = *tensor.mutable_shape()->add_dim();
    shape[axis] > 0 ? size.set_dim_value(shape[axis])
                    : size.set_dim_param(fmt::format("size_{}", axis + 1));
  }
}

void set(onnx::AttributeProto& attribute, Index value) {
  attribute.set_type(onnx::AttributeProto::INT);
  attribute.set_i(value);
}
void set(onnx::AttributeProto& attribute, float value) {
  attribute.set_type(onnx::AttributeProto::FLOAT);
  attribute.set_f(value);
}
void set(onnx::AttributeProto& attribute, const std::string& value) {
  attribute.set_type(onnx::AttributeProto::STRING);
  attribute.set_s(value);
}
void set(onnx::AttributeProto& attribute, const Shape& values) {
  attribute.set_type(onnx::AttributeProto::INTS);
  for (const Index value : values) attribute.add_ints(value);
}
void set(onnx::AttributeProto& attribute, const Strings& values) {
  attribute.set_type(onnx::AttributeProto::STRINGS);
  for (const std::string& value : values) attribute.add_strings(value);
}

}  // namespace

Value GraphBuilder::input(const std::string& name, Type type, const Shape& shape) {
  describe(*graph_.add_input(), name, type, shape);
  return name;
}

void GraphBuilder::output(const std::string& name, const Value& value, Type type,
                          const Shape& shape) {
  op("Identity", {value});
  graph_.mutable_node(graph_.node_size() - 1)->set_output(0, name);
  describe(*graph_.add_output(), name, type, shape);
}

Value GraphBuilder::op(const std::string& kind, const std::vector<Value>& inputs,
                       const std::vector<Attribute>& attributes) {
  onnx::NodeProto& node = *graph_.add_node();
  node.set_op_type(kind);
  if (kind == "LabelEncoder") node.set_domain(kMlDomain);
  node.set_name(fmt::format("{}/{}_{}", scope, kind, graph_.node_size()));
  node.add_output(node.name());
  for (const Value& input : inputs) node.add_input(input);
  for (const Attribute& given : attributes) {
    onnx::AttributeProto& attribute = *node.add_attribute();
    attribute.set_name(given.first);
    std::visit([&](const auto& value) { set(attribute, value); }, given.second);
  }
  return node.name();
}

onnx::TensorProto& GraphBuilder::constant(Type type, const Shape& shape) {
  onnx::TensorProto& tensor = *graph_.add_initializer();
  tensor.set_name(fmt::format("{}/constant_{}", scope, graph_.initializer_size()));
  tensor.set_data_type(type);
  for (const Index size : shape) tensor.add_dims(size);
  return tensor;
}

Value GraphBuilder::floats(ConstFloats values, const Shape& shape) {
  onnx::TensorProto& tensor = constant(kFloat, shape);
  tensor.set_raw_data(values.data(), values.size_bytes());
  return tensor.name();
}

Value GraphBuilder::doubles(std::span<const double> values) {
  onnx::TensorProto& tensor = constant(kDouble, {std::ssize(values)});
  tensor.set_raw_data(values.data(), values.size_bytes());
  return tensor.name();
}

Value GraphBuilder::ints(const Shape& values) {
  onnx::TensorProto& tensor = constant(kInt64, {std::ssize(values)});
  for (const Index value : values) tensor.add_int64_data(value);
  return tensor.name();
}

Value GraphBuilder::scalar(double value, Type type) {
  onnx::TensorProto& tensor = constant(type, {});
  type == kFloat    ? tensor.add_float_data(static_cast<float>(value))
  : type == kDouble ? tensor.add_double_data(value)
                    : tensor.add_int64_data(static_cast<Index>(value));
  return tensor.name();
}

Value GraphBuilder::text(const std::string& value) {
  onnx::TensorProto& tensor = constant(kString, {});
  tensor.add_string_data(value);
  return tensor.name();
}

Value GraphBuilder::reshape(const Value& value, Shape of_sample) {
  of_sample.insert(of_sample.begin(), -1);
  return op("Reshape", {value, ints(of_sample)});
}

}  // namespace lockstep::onnx_export
