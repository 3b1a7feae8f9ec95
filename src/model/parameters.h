#pragma once

#include <algorithm>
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

inline Shape with_last_axis(Shape shape, Index size) {
  shape.at(shape.size() - 1) = size;
  return shape;
}

// Keeps every later product of sizes inside 64 bits.
void check_size(const Shape& shape);

// In host memory: layers work out from them which rows of their tables a batch touches.
struct Tokens {
  ConstIndices ids;
  ConstIndices labels;
};

struct Parameter {
  enum class Role {
    kDense,
    kTable,       // A step touches only some of its rows.
    kStatistics,  // Not trained. Its place in the gradient carries sums for its layer.
  };

  std::string name;  // dense_1/weight
  Shape shape;
  float initial_bound = 0;  // It starts uniform in [-bound, bound],
  Range ones;               // or else at 1 here and 0 elsewhere.
  Role role = Role::kDense;
  // The most of a table that one sample touches, or how many one sample adds to the statistics.
  Index rows_of_a_sample = 0;
  // The matrix at the start of each row whose columns --max-norm limits. Default: the whole array.
  std::pair<Index, Index> unit_shape;
  // Its rows get gradients of very different sizes, and a block's noise would drown the small ones.
  bool is_sensitive = false;
  float momentum = 0;  // Of statistics.
  // Adds the rows of a table that these tokens touch to `rows`.
  std::function<void(const Tokens&)> want_rows;

  Range place;        // In the flat buffers.
  Tensor values;      // The master weights, in fp32. A table has a row for each of its first axis.
  Tensor gradient;    // fp32.
  Tensor working;     // What products read: its 16-bit copy, or else `values`.
  Index version = 0;  // Of that copy, as in ops::Operand.

  // A table's gradient has only these rows, which are sorted, and lies at a place of its own.
  std::vector<Index> rows;
  Index gradient_begin = 0;

  ops::Operand operand(bool transposed = false) const { return {working, transposed, version}; }
  Index width() const { return size_of(shape) / shape.front(); }
  Index slot_of(Index row) const { return std::ranges::lower_bound(rows, row) - rows.begin(); }
  // Padded, so that allreduces come in few lengths.
  Range gradient_of(Index row_count) const {
    return {gradient_begin, gradient_begin + round_up(row_count * width(), 8 * kBlock)};
  }
  Range used_gradient() const { return gradient_of(std::ssize(rows)); }
};

// Lays parameters out in flat buffers, in these regions:
//   coded   large matrices, last layer first, each padded with zeros to whole blocks. Their
//           gradients become final from the front, and travel through the codec.
//   sensitive  large matrices, padded likewise, which take at least 4 bits
//   small   matrices, which travel in fp32
//   vectors (biases), which travel in fp32 and do not decay
//   statistics, which travel in fp32 and are not trained
//   tables  Only here does the gradient's layout differ.
class Parameters {
 public:
  Parameters() = default;
  explicit Parameters(std::vector<Parameter*> in_model_order);

  const std::vector<Parameter*>& all() const { return parameters_; }
  const std::vector<Parameter*>& tables() const { return tables_; }
  Index count() const;
  Index flat_size() const { return flat_size_; }
  Range coded() const { return {0, coded_end_}; }
  Range sensitive() const { return {coded_end_, exact_.begin}; }
  Range exact() const { return exact_; }
  Range decaying() const { return {0, decaying_end_}; }
  Range trained() const { return {0, trained_end_}; }  // Without the tables.

  // With a gradient for so many samples in all, unless that is 0.
  void allocate(Device& device, Stream& stream, Index batch, DType working_type = DType::kFp32);
  Floats values() const { return values_.span(); }
  // The 16-bit copy of what `trained` covers. Empty under fp32.
  Tensor working() const { return working_; }
  Floats gradient() const { return gradient_; }
  // Moves the gradient to zeroed memory that someone else owns.
  void keep_gradient_in(Floats memory);

  void initialize(Stream& stream, Key key);
  void load_values(Stream& stream, const io::Checkpoint& from);
  // Whoever else writes the values must call this afterwards,
  void refresh_working_copy(Stream& stream);
  // or this, if it has written the working copy too.
  void note_new_working_copy();

  // After a step that stood, with the gradient summed over all its samples.
  void track_statistics(Stream& stream, ConstFloats summed_gradient, Index samples) const;

  // An allreduce in place leaves noise in the padding, which must not be sent again.
  void clear_gradient_padding(Stream& stream) const;

  // Between a buffer of this layout and arrays named PREFIX/dense_1/weight and so on. The buffer
  // may end before the tables.
  void save(Stream& stream, ConstFloats flat, const std::string& prefix, io::Checkpoint& to) const;
  void load(Stream& stream, const io::Checkpoint& from, const std::string& prefix,
            Floats flat) const;

 private:
  std::vector<Parameter*> parameters_;
  std::vector<Parameter*> tables_;
  Index coded_end_ = 0;
  Range exact_;
  Index decaying_end_ = 0;
  Index trained_end_ = 0;
  Index flat_size_ = 0;

  Buffer<float> values_;
  Buffer<std::byte> working_memory_;
  Tensor working_;
  Buffer<float> own_gradient_;
  Floats gradient_;
};

}  // namespace lockstep
