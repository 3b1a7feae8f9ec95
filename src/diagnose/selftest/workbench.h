#pragma once

#include <vector>

#include "ops/buffer.h"

namespace lockstep::selftest {

// Makes operands for a matrix of some shape and type. The same calls give the same values on any
// device.
class Workbench {
 public:
  Workbench(Device& device, Index matrix_rows, Index matrix_columns, DType element = DType::kFp32);

  // These have the workbench's type,
  Tensor random(Index row_count, Index column_count, float low = -2, float high = 2);
  Tensor matrix(float low = -2, float high = 2) { return random(rows, columns, low, high); }
  // and these are always fp32.
  Tensor floats(Index row_count, Index column_count, float low = -2, float high = 2);
  Tensor float_matrix(float low = -2, float high = 2) { return floats(rows, columns, low, high); }
  Tensor vector(Index count, float low = -2, float high = 2) { return floats(1, count, low, high); }

  // `count` numbers from 0 to below `limit`, at random.
  ConstIndices indices(Index count, Index limit);
  // 0, step, 2 * step and so on.
  ConstIndices multiples(Index count, Index step = 1);
  Bytes zeros(Index bytes);
  Stream& stream() const { return *stream_; }

  const Index rows;
  const Index columns;
  const DType type;

  template <class T>
  std::span<T> upload(const std::vector<T>& values) {
    const std::span<T> array(reinterpret_cast<T*>(zeros(std::ssize(values) * sizeof(T)).data()),
                             values.size());
    stream_->copy(values, array);
    stream_->synchronize();
    return array;
  }

 private:
  Tensor filled(DType element, Index row_count, Index column_count, float low, float high);

  Device& device_;
  std::vector<Buffer<std::byte>> arrays_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace lockstep::selftest
