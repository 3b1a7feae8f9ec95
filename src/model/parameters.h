#pragma once

#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "ops/buffer.h"

namespace lockstep {

using Shape = std::vector<Index>;

inline Index size_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies<>());
}

struct Parameter {
  std::string name;  // dense_1/weight
  Shape shape;
  float initial_bound = 0;  // It starts uniform in [-bound, bound].

  Range place;  // In the flat buffers.
  Floats values;
  Floats gradient;
};

// Lays parameters out in flat buffers, in three regions:
//   coded   large matrices, last layer first, each padded with zeros to whole blocks. Their
//           gradients become final from the front, and travel through the codec.
//   small   matrices, which travel in fp32
//   vectors (biases), which travel in fp32 and do not decay
class Parameters {
 public:
  Parameters() = default;
  explicit Parameters(std::vector<Parameter*> in_model_order);

  Index count() const;
  Index flat_size() const { return exact_.end; }
  Range coded() const { return {0, exact_.begin}; }
  Range exact() const { return exact_; }
  Range decaying() const { return {0, decaying_end_}; }

  void allocate(Device& device, Stream& stream, bool with_gradient);
  Floats values() const { return values_.span(); }
  Floats gradient() const { return gradient_; }
  // Moves the gradient to zeroed memory that someone else owns.
  void keep_gradient_in(Floats memory);

  void initialize(Stream& stream, Key key) const;

  // An allreduce in place leaves noise in the padding, which must not be sent again.
  void clear_gradient_padding(Stream& stream) const;

  // Between a buffer of this layout and arrays named PREFIX/dense_1/weight and so on.
  void save(Stream& stream, ConstFloats flat, const std::string& prefix, io::Checkpoint& to) const;
  void load(Stream& stream, const io::Checkpoint& from, const std::string& prefix,
            Floats flat) const;

 private:
  std::vector<Parameter*> parameters_;
  Range exact_;
  Index decaying_end_ = 0;
  Buffer<float> values_;
  Buffer<float> own_gradient_;
  Floats gradient_;
};

}  // namespace lockstep
