#include "src/infer/int8/weights.h"

#include <cmath>

namespace lockstep {
namespace {

constexpr std::string_view kSteps = "_step";
constexpr std::string_view kInput = "_input";

ConstFloats companion(const io::Checkpoint& checkpoint, const io::NamedArray& codes,
                      std::string_view suffix, Index size) {
  const io::NamedArray* array = checkpoint.find(codes.path + std::string(suffix));
  if (array == nullptr || array->shape != Shape{size})
    refuse("{} is damaged: /{}{} is missing or misshapen.", checkpoint.name, printable(codes.path),
           suffix);
  return array->values;
}

float step_for(float span, int steps) {
  return std::isnormal(span / static_cast<float>(steps)) ? span / static_cast<float>(steps) : 1;
}

}  // namespace

void quantize_layer(io::Checkpoint& checkpoint, const std::string& layer, ValueRange input) {
  const std::string path = "model/" + layer + "/weight";
  io::NamedArray& weights = *std::ranges::find(checkpoint.arrays, path, &io::NamedArray::path);
  const Index units = weights.shape.back();
  std::vector<float> steps(units);
  for (size_t i = 0; i < weights.values.size(); ++i)
    steps[i % units] = std::max(steps[i % units], std::abs(weights.values[i]));
  for (float& step : steps) step = step_for(step, ops::kLargestInt8Weight);
  for (size_t i = 0; i < weights.values.size(); ++i)
    weights.values[i] = std::round(weights.values[i] / steps[i % units]);
  weights.is_int8 = true;
  weights.type = DType::kFp32;
  const float step = step_for(input.high - input.low, 255);
  checkpoint.arrays.push_back({path + std::string(kSteps), {units}, std::move(steps)});
  checkpoint.arrays.push_back(
      {path + std::string(kInput), {2}, {step, std::round(std::abs(input.low) / step)}});
}

void dequantize(io::Checkpoint& checkpoint) {
  for (io::NamedArray& array : checkpoint.arrays) {
    if (!std::exchange(array.is_int8, false) || array.shape.empty()) continue;
    const ConstFloats steps = companion(checkpoint, array, kSteps, array.shape.back());
    for (size_t i = 0; i < array.values.size(); ++i) array.values[i] *= steps[i % steps.size()];
  }
  std::erase_if(checkpoint.arrays, [](const io::NamedArray& array) {
    return array.path.ends_with(kSteps) || array.path.ends_with(kInput);
  });
}

std::optional<Int8Weights> int8_weights_in(const io::Checkpoint& checkpoint, const Node& node) {
  const io::NamedArray* codes = checkpoint.find("model/" + node.name + "/weight");
  if (codes == nullptr || !codes->is_int8 || node.spelled.empty()) return {};
  const ConstFloats input = companion(checkpoint, *codes, kInput, 2);
  if (!is_quantizable(node) || !(input[1] >= 0 && input[1] <= 255) ||
      std::ranges::any_of(codes->values,
                          [](float code) { return std::abs(code) > ops::kLargestInt8Weight; })) {
    refuse("{} is damaged: {} cannot have such int8 codes.", checkpoint.name, node.name);
  }
  Int8Weights weights{
      {codes->values.begin(), codes->values.end()}, {}, {1 / input[0], static_cast<int>(input[1])}};
  for (const float step : companion(checkpoint, *codes, kSteps, codes->shape.back()))
    weights.scales.push_back(step * input[0]);
  return weights;
}

}  // namespace lockstep
