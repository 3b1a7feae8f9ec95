#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "ops/base/error.h"
#include "ops/buffer.h"
#include "ops/workspace.h"
#include "src/model/partition.h"
#include "src/model/state_dict.h"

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

// A batch's token ids in host memory, from which layers find the rows of tables that it touches.
struct Tokens {
  ConstIndices ids;
  ConstIndices labels;
};

struct Parameter {
  enum class Role {
    kDense,
    kTable,       // A step touches only some of its rows.
    kStatistics,  // Not trained. Its range of the gradient carries its layer's sums.
  };

  std::string name;  // dense_1/weight
  Shape shape;
  float initial_bound = 0;  // If not 0, the values start uniform in [-bound, bound].
  Range ones;               // Otherwise they start as 1 in this range, and 0 outside.
  Role role = Role::kDense;
  // The most of a table that one sample touches, or how many one sample adds to the statistics.
  Index rows_of_a_sample = 0;
  // The matrix at the start of each row whose columns --max-norm limits. Default: the whole array.
  std::pair<Index, Index> unit_shape;
  bool is_embedding = false;      // Of tokens or positions, with a dense gradient.
  Index unused_values = 0;        // So many at its end never get a gradient.
  bool is_hidden_matrix = false;  // Muon orthogonalises its updates.
  bool is_frozen = false;
  // Only products and lookups read it, and those take any type. If it is frozen, its layer computes
  // no gradient for it.
  bool is_operand = false;
  DType stored_type = DType::kFp32;  // Its type in the checkpoint that it comes from.
  float momentum = 0;                // How fast running statistics follow the batches'.
  // Adds the rows of a table that these tokens touch to `rows`.
  std::function<void(const Tokens&)> want_rows;

  Range range;  // Its range of the flat buffers, or past their end if it is frozen.
  // The master weights. A table has a row for each of its first axis. They are fp32, except that a
  // frozen operand has only its 16 bits, if products read no more or it came with no more.
  // So has an operand whose master weights the ranks divide.
  Tensor values;
  Tensor gradient;    // fp32.
  Tensor working;     // What products read: a GPU's 16-bit copy, or else `values`.
  Index version = 0;  // Changes whenever those do, so that packed weights are renewed.
  bool is_for_decoding = false;

  // A table's gradient has only these rows, which are sorted, and starts at `gradient_begin`.
  std::vector<Index> rows;
  Index gradient_begin = 0;

  bool is_trained() const { return !is_frozen && role != Role::kStatistics; }
  // Some of the values that it starts from, from index `first` on.
  void draw(Key key, Index first, Floats out) const;
  void initialize(Stream& stream, Key key, const StateTensor& entry) const;
  ops::Operand operand(bool transposed = false) const {
    return {working, transposed, version, is_for_decoding};
  }
  Index width() const { return size_of(shape) / shape.front(); }
  Index slot_of(Index row) const { return std::ranges::lower_bound(rows, row) - rows.begin(); }
  // Padded, so that allreduces come in few lengths.
  Range gradient_of(Index row_count) const {
    return {gradient_begin, gradient_begin + round_up(row_count * width(), 8 * kBlock)};
  }
  Range used_gradient() const { return gradient_of(std::ssize(rows)); }
};

// Lays parameters out in flat buffers, in these regions:
//   compressed  large matrices, last layer first, each padded with zeros to whole blocks. Their
//               gradients become final from the front, and travel through the codec.
//   min_4bit    large embeddings, padded likewise, which take at least 4 bits
//   fp32        small matrices; vectors, which do not decay; and statistics, which are not trained
//   tables      Only here does the gradient's layout differ.
// Frozen parameters lie apart, and have no part in the gradient or in the optimizer's state.
class Parameters {
 public:
  Parameters() = default;
  explicit Parameters(std::vector<Parameter*> in_model_order);

  const std::vector<Parameter*>& all() const { return parameters_; }
  const std::vector<Parameter*>& tables() const { return tables_; }
  Index count() const;
  Index flat_size() const { return flat_size_; }
  Range compressed() const { return {0, compressed_end_}; }
  Range min_4bit() const { return {compressed_end_, fp32_.begin}; }
  Range fp32() const { return fp32_; }
  Range decaying() const { return {0, decaying_end_}; }
  Range trained() const { return {0, trained_end_}; }  // Without the tables.

  // `batch` bounds the rows of a table that a step touches. With 0 there is no gradient.
  void allocate(Device& device, Stream& stream, Index batch, DType working_type = DType::kFp32,
                Partition partition = {});
  const Partition& partition() const { return partition_; }
  const PackedRanges& held() const { return held_; }  // What this rank updates.
  // The master weights. They are in the flat layout, unless the partition divides them.
  Floats values() const { return values_.span(); }
  Floats master(Range range) const { return values_[masters_.place_of(range)]; }
  // The 16-bit copy of what `trained` covers. Empty under fp32, and on a CPU, whose products round
  // the master weights as they read them.
  Tensor working() const { return working_; }
  Floats gradient() const { return gradient_; }
  Index weight_bytes() const {
    return std::ssize(std::as_bytes(values())) + working_memory_.size() + frozen_memory_.size();
  }
  // Moves the gradient to zeroed memory that someone else owns.
  void keep_gradient_in(Floats memory);

  void initialize(Stream& stream, Key key);
  // Code that has written the master weights must call this afterwards.
  void refresh_working_copy(Stream& stream);
  // Code that has written the working copy as well calls this instead.
  void note_new_working_copy();
  // Promises that products take only a few rows.
  void fix_for_decoding();

  // Updates batchnorm's running statistics, after a step that was not skipped.
  void track_statistics(Stream& stream, ConstFloats summed_gradient, Index samples) const;

  // A codec leaves noise in the padding of a buffer in this layout, which must not be sent again.
  void clear_padding(Stream& stream, Floats flat) const;

  // It also leaves some in the unused values of a summed gradient, where Adam would follow it.
  void clear_unused(Stream& stream, Floats sum) const;

  // Lists the first `length` values of a buffer in this layout as FOLDER/dense_1/weight and so on.
  // `flat` is empty if another rank has the buffer.
  void add_to(StateDict& state, const std::string& folder, Floats flat, Index length) const;
  // A parameter's entry for a buffer that has the ranges of `packed`, which this rank holds.
  StateTensor entry_for(const Parameter& parameter, const std::string& folder, Floats buffer,
                        const PackedRanges& packed) const;
  StateDict state_dict() const;  // The weights, under model/.

  // It returns once the stream may read this parameter, or with null all of them. A gather may need
  // every rank's help, so each waits for all weights before it blocks on the other ranks.
  std::function<void(const Parameter*)> wait_for_weights = [](const Parameter*) {};

 private:
  void place_frozen(ops::Workspace& memory, DType working_type, bool copies);

  std::vector<Parameter*> parameters_;
  std::vector<Parameter*> tables_;
  Index compressed_end_ = 0;
  Range fp32_;
  Index decaying_end_ = 0;
  Index trained_end_ = 0;
  Index flat_size_ = 0;

  Partition partition_;
  PackedRanges held_;
  PackedRanges masters_;  // The ranges in `values_`.
  Buffer<float> values_;
  Buffer<std::byte> working_memory_;
  Tensor working_;
  Buffer<std::byte> frozen_memory_;
  std::vector<Buffer<float>> unused_gradients_;  // Of frozen parameters that cannot skip theirs.
  Buffer<float> own_gradient_;
  Floats gradient_;
};

}  // namespace lockstep
