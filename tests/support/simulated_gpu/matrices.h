#pragma once

#include <library_types.h>

#include <vector>

#include "ops/half.h"
#include "tests/support/simulated_gpu/machine.h"

// What the stand-ins for cuBLAS and cuBLASLt share. Matrices are column-major.
namespace simulated {

inline size_t width_of(cudaDataType type) { return type == CUDA_R_32F ? 4 : 2; }

// TF32 keeps ten bits of the fraction.
inline float to_tf32(float value) {
  return lockstep::float_of((lockstep::bits_of(value) + 0x1000) & ~0x1fffU);
}

struct Matrix {
  const void* values;
  cudaDataType type;
  bool transposed;
  int rows;  // Of op(matrix).
  int columns;
  int leading;

  int stored_rows() const { return transposed ? columns : rows; }
  bool is_valid() const {
    return rows >= 0 && columns >= 0 && leading >= std::max(1, stored_rows());
  }

  double bytes() const { return static_cast<double>(width_of(type)) * rows * columns; }

  // The cuBLAS guide's condition for the fastest tensor-core kernels.
  bool is_aligned() const {
    return (reinterpret_cast<std::uintptr_t>(values) | leading * width_of(type) |
            stored_rows() * width_of(type)) %
               16 ==
           0;
  }

  void use(Use how) const {
    const size_t width = width_of(type);
    require(reinterpret_cast<std::uintptr_t>(values) % width == 0, "a matrix is misaligned");
    for (size_t column = 0; column < static_cast<size_t>(transposed ? rows : columns); ++column) {
      touch(static_cast<const char*>(values) + column * leading * width, stored_rows() * width,
            how);
    }
  }

  float at(size_t row, size_t column) const {
    const size_t place = transposed ? row * leading + column : column * leading + row;
    if (type == CUDA_R_32F) return static_cast<const float*>(values)[place];
    const std::uint16_t half = static_cast<const std::uint16_t*>(values)[place];
    return type == CUDA_R_16F ? lockstep::from_fp16(half) : lockstep::from_bf16(half);
  }

  // Only for a result, which is never transposed.
  void set(size_t row, size_t column, float value) const {
    const size_t place = column * leading + row;
    void* out = const_cast<void*>(values);
    if (type == CUDA_R_32F) return void(static_cast<float*>(out)[place] = value);
    static_cast<std::uint16_t*>(out)[place] =
        type == CUDA_R_16F ? lockstep::to_fp16(value) : lockstep::to_bf16(value);
  }

  // Column by column.
  std::vector<float> read(bool tf32) const {
    use(Use::kRead);
    std::vector<float> all;
    for (int column = 0; column < columns; ++column) {
      for (int row = 0; row < rows; ++row)
        all.push_back(tf32 ? to_tf32(at(row, column)) : at(row, column));
    }
    return all;
  }
};

// c = finish(alpha a b + beta c)
struct Product {
  Matrix a;
  Matrix b;
  Matrix c;
  float alpha;
  float beta;
  bool tf32;

  Launch launch(const char* name) const {
    return {name, a.bytes() + b.bytes() + c.bytes() * (beta != 0 ? 2 : 1), 1,
            a.is_aligned() && b.is_aligned() && c.is_aligned()};
  }

  // Calls finish(row, column, value) for each result.
  template <class Finish>
  void work_out(const Finish& finish) const {
    const std::vector<float> left = a.read(tf32);
    const std::vector<float> right = b.read(tf32);
    if (beta != 0) c.use(Use::kRead);
    c.use(Use::kWrite);
    for (size_t column = 0; column < static_cast<size_t>(c.columns); ++column) {
      std::vector<float> sums(c.rows);
      for (size_t k = 0; k < static_cast<size_t>(a.columns); ++k) {
        for (int row = 0; row < c.rows; ++row)
          sums[row] += left[k * a.rows + row] * right[column * b.rows + k];
      }
      for (int row = 0; row < c.rows; ++row) {
        const float value = alpha * sums[row] + (beta == 0 ? 0 : beta * c.at(row, column));
        c.set(row, column, finish(row, column, value));
      }
    }
  }
};

}  // namespace simulated
