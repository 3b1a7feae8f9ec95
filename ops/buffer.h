#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ops/device.h"

namespace lockstep {

// Owns an array on a device. The device must outlive it.
template <class T, Memory kMemory = Memory::kDevice>
class Buffer {
 public:
  Buffer() = default;
  Buffer(Device& device, Index size)
      : values_(size > 0 ? static_cast<T*>(device.allocate(size * sizeof(T), kMemory)) : nullptr,
                Release{&device}),
        size_(size) {}

  Index size() const { return values_ ? size_ : 0; }
  std::span<T> span() const { return {values_.get(), static_cast<size_t>(size())}; }
  std::span<T> first(Index count) const { return span().first(count); }
  std::span<T> operator[](Range range) const { return slice(span(), range); }

  // Grows the buffer if needed, and then loses its contents. Only `stream` may be using it.
  std::span<T> at_least(Index count, Device& device, Stream& stream) {
    if (size() < count) {
      stream.synchronize();
      *this = {};
      *this = {device, count};
    }
    return first(count);
  }

 private:
  struct Release {
    Device* device;
    void operator()(T* pointer) const { device->release(pointer, kMemory); }
  };

  std::unique_ptr<T, Release> values_{nullptr, Release{nullptr}};
  Index size_ = 0;
};

template <class T>
using HostBuffer = Buffer<T, Memory::kHost>;

template <class T>
std::vector<std::remove_const_t<T>> read_back(Stream& stream, std::span<T> from) {
  std::vector<std::remove_const_t<T>> values(from.size());
  stream.copy(from, std::span(values));
  stream.synchronize();
  return values;
}

// Copies a tensor of any type to the host as fp32, row by row.
inline std::vector<float> read_back(Stream& stream, const ConstTensor& from) {
  if (from.empty()) return {};
  const std::vector<std::byte> bytes =
      read_back(stream, ConstBytes(from.data, from.address(from.rows - 1, from.columns)));
  ConstTensor copy = from;
  copy.data = bytes.data();
  std::vector<float> values(from.size());
  for (Index row = 0; row < from.rows; ++row) {
    for (Index i = 0; i < from.columns; ++i) values[row * from.columns + i] = copy.read(row, i);
  }
  return values;
}

// Copies values from the host to a contiguous tensor of any type, and waits until they are there.
inline void write_values(Stream& stream, ConstFloats values, const Tensor& to) {
  std::vector<std::uint16_t> halves(to.is_16_bit() ? values.size() : 0);
  if (to.is_16_bit()) narrow_values(values, to.type, halves);
  stream.copy(to.is_16_bit() ? std::as_bytes(std::span(halves)) : std::as_bytes(values),
              to.bytes());
  stream.synchronize();
}

}  // namespace lockstep
