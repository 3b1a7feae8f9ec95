#include "src/infer/int8/weights.h"

#include <cmath>

namespace lockstep {
namespace {

constexpr std::string_view kSteps = "_step";
constexpr std::string_view kInput = "_input";

const io::NamedArray& companion(const io::Checkpoint& checkpoint, const io::NamedArray& codes,
                                std::string_view suffix, Index size) {
  const io::NamedArray* array = checkpoint.find(codes.path + std::string(suffix));
  if (array == nullptr || array->shape != Shape{size})
    refuse("{} is damaged: /{}{} is missing or misshapen.", checkpoint.name, printable(codes.path),
           suffix);
  return *array;
}

template <class Visit>
void for_each_value(const io::NamedArray& array, const Visit& visit) {
  std::vector<float> values;
  for_each_piece(array.size(), io::kArrayPiece, [&](Range piece) {
    values.resize(piece.size());
    array.read(piece.begin, values);
    for (Index i = piece.begin; i < piece.end; ++i) visit(i, values[i - piece.begin]);
  });
}

// An array that gives change(value, its column's step) whenever it is read.
template <class Change>
io::NamedArray by_column(const io::NamedArray& array, const io::NamedArray& of_columns,
                         Change change) {
  return {.path = array.path, .shape = array.shape, .source = [=](Index first, Floats out) {
            const std::vector<float> steps = of_columns.read_all();
            array.read(first, out);
            for (size_t i = 0; i < out.size(); ++i)
              out[i] = change(out[i], steps[(first + i) % steps.size()]);
          }};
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
  for_each_value(weights, [&](Index i, float value) {
    steps[i % units] = std::max(steps[i % units], std::abs(value));
  });
  for (float& step : steps) step = step_for(step, ops::kLargestInt8Weight);
  weights = by_column(weights, {.shape = {units}, .values = steps},
                      [](float value, float step) { return std::round(value / step); });
  weights.is_int8 = true;
  const float step = step_for(input.high - input.low, 255);
  checkpoint.arrays.push_back({path + std::string(kSteps), {units}, std::move(steps)});
  checkpoint.arrays.push_back(
      {path + std::string(kInput), {2}, {step, std::round(std::abs(input.low) / step)}});
}

void dequantize(io::Checkpoint& checkpoint) {
  for (io::NamedArray& array : checkpoint.arrays) {
    if (array.is_int8 && !array.shape.empty())
      array = by_column(array, companion(checkpoint, array, kSteps, array.shape.back()),
                        std::multiplies<>());
  }
  std::erase_if(checkpoint.arrays, [](const io::NamedArray& array) {
    return array.path.ends_with(kSteps) || array.path.ends_with(kInput);
  });
}

Int8Weights int8_weights_in(const io::Checkpoint& checkpoint, const Node& node) {
  const io::NamedArray& codes = *checkpoint.find("model/" + node.name + "/weight");
  const std::vector<float> input = companion(checkpoint, codes, kInput, 2).read_all();
  bool is_sound = input[1] >= 0 && input[1] <= 255;
  Int8Weights weights{std::vector<std::int8_t>(codes.size())};
  for_each_value(codes, [&](Index i, float code) {
    is_sound &= std::abs(code) <= ops::kLargestInt8Weight;
    weights.codes[i] = static_cast<std::int8_t>(code);
  });
  if (!is_sound)
    refuse("{} is damaged: {} cannot have such int8 codes.", checkpoint.name, node.name);
  weights.input = {1 / input[0], static_cast<int>(input[1])};
  for (const float step : companion(checkpoint, codes, kSteps, codes.shape.back()).read_all())
    weights.scales.push_back(step * input[0]);
  return weights;
}

}  // namespace lockstep
