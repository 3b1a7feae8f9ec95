#include "src/model/parameters.h"

#include <algorithm>

#include "ops/error.h"
#include "ops/text.h"

namespace lockstep {
namespace {

enum class Region { kCoded, kSmall, kVectors };

Region region_of(const Parameter& parameter) {
  constexpr Index kSmallestCoded = 8 * kBlock;
  if (parameter.shape.size() < 2) return Region::kVectors;
  return size_of(parameter.shape) < kSmallestCoded ? Region::kSmall : Region::kCoded;
}

}  // namespace

Parameters::Parameters(std::vector<Parameter*> in_model_order)
    : parameters_(std::move(in_model_order)) {
  constexpr Index kCacheLine = 16;
  Index end = 0;
  const auto lay_out = [&](Region region, Index alignment) {
    std::for_each(parameters_.rbegin(), parameters_.rend(), [&](Parameter* parameter) {
      if (region_of(*parameter) != region) return;
      parameter->place = {end, end + size_of(parameter->shape)};
      end = round_up(parameter->place.end, alignment);
    });
    return end;
  };
  exact_.begin = lay_out(Region::kCoded, kBlock);
  decaying_end_ = lay_out(Region::kSmall, kCacheLine);
  exact_.end = lay_out(Region::kVectors, kCacheLine);
}

Index Parameters::count() const {
  Index total = 0;
  for (const Parameter* parameter : parameters_) total += parameter->place.size();
  return total;
}

void Parameters::allocate(Device& device, Stream& stream, bool with_gradient) {
  values_ = Buffer<float>(device, flat_size());
  stream.zero(values());
  for (Parameter* parameter : parameters_) parameter->values = values_[parameter->place];
  if (!with_gradient) return;
  Buffer<float> gradient(device, flat_size());
  stream.zero(gradient.span());
  keep_gradient_in(gradient.span());
  own_gradient_ = std::move(gradient);
}

void Parameters::keep_gradient_in(Floats memory) {
  own_gradient_ = {};
  gradient_ = memory;
  for (Parameter* parameter : parameters_) parameter->gradient = slice(memory, parameter->place);
}

void Parameters::initialize(Stream& stream, Key key) const {
  for (Index number = 0; number < std::ssize(parameters_); ++number) {
    const Parameter& parameter = *parameters_[number];
    if (parameter.initial_bound == 0) continue;
    const Key own = key.with(number);
    std::vector<float> values(parameter.place.size());
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = (2 * own.uniform(i) - 1) * parameter.initial_bound;
    }
    stream.copy(values, parameter.values);
    stream.synchronize();
  }
}

void Parameters::clear_gradient_padding(Stream& stream) const {
  for (const Parameter* parameter : parameters_) {
    const Range padding{parameter->place.end, round_up(parameter->place.end, kBlock)};
    if (region_of(*parameter) == Region::kCoded && !padding.empty())
      stream.zero(slice(gradient_, padding));
  }
}

void Parameters::save(Stream& stream, ConstFloats flat, const std::string& prefix,
                      io::Checkpoint& to) const {
  for (const Parameter* parameter : parameters_) {
    to.arrays.push_back({prefix + "/" + parameter->name, parameter->shape,
                         std::vector<float>(parameter->place.size())});
    stream.copy(slice(flat, parameter->place), std::span(to.arrays.back().values));
  }
  stream.synchronize();
}

void Parameters::load(Stream& stream, const io::Checkpoint& from, const std::string& prefix,
                      Floats flat) const {
  for (const Parameter* parameter : parameters_) {
    const std::string path = prefix + "/" + parameter->name;
    const io::NamedArray* array = from.find(path);
    if (array == nullptr) refuse("{} has no /{}, which the model needs.", from.name, path);
    if (array->shape != parameter->shape) {
      refuse("{}: /{} has the shape {}, and the model needs {}.", from.name, path,
             format_shape(array->shape), format_shape(parameter->shape));
    }
    stream.copy(array->values, slice(flat, parameter->place));
  }
  stream.synchronize();
}

}  // namespace lockstep
