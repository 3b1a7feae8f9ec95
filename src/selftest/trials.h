#pragma once

#include <functional>
#include <vector>

#include "ops/buffer.h"

namespace lockstep::selftest {

// Makes arrays for a matrix of some shape. The same calls give the same values on any device.
class Workbench {
 public:
  Workbench(Device& device, Index matrix_rows, Index matrix_columns);

  Floats random(Index count, float low = -2, float high = 2);
  Floats matrix(float low = -2, float high = 2) { return random(rows * columns, low, high); }
  // `count` numbers from 0 to below `limit`, at random.
  ConstIndices indices(Index count, Index limit);
  // 0, step, 2 * step and so on.
  ConstIndices multiples(Index count, Index step = 1);
  Bytes zeros(Index bytes);
  Stream& stream() const { return *stream_; }

  const Index rows;
  const Index columns;

  template <class T>
  std::span<T> upload(const std::vector<T>& values) {
    const std::span<T> array(reinterpret_cast<T*>(zeros(std::ssize(values) * sizeof(T)).data()),
                             values.size());
    stream_->copy(values, array);
    stream_->synchronize();
    return array;
  }

 private:
  Device& device_;
  std::vector<Buffer<std::byte>> arrays_;
  std::unique_ptr<Stream> stream_;
};

struct Trial {
  Op op;
  std::vector<ConstFloats> results;
  double bytes_per_value = 0;     // That it must move. 0 if memory is not what limits it.
  const double* total = nullptr;  // A further result.
  std::vector<Op> afterwards;     // Make the results readable.
};

struct KernelCheck {
  std::string name;
  double tolerance;  // As a share of the largest result.
  std::function<Trial(Workbench&)> prepare;
};

void add_row_checks(std::vector<KernelCheck>& checks);
void add_network_checks(std::vector<KernelCheck>& checks);

// A new op needs an entry here; a test sees to that.
std::vector<KernelCheck> kernel_checks();

}  // namespace lockstep::selftest
