#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "ops/buffer.h"

namespace lockstep::test {

struct Backend {
  std::string name;
  std::int64_t vector_target = 0;  // Highway's bit for it; 0 is the best one.
  bool gpu = false;
};

// Each instruction set that this processor runs, and the GPU where the test program has one.
std::vector<Backend> every_backend();
// The best instruction set, and the GPU.
std::vector<Backend> every_device();

// A device and a stream, with arrays that live as long as they do.
class Bench {
 public:
  explicit Bench(const Backend& backend, int threads = 2);
  ~Bench();
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;

  Device& device() const { return *device_; }
  Stream& stream() const { return *stream_; }
  void run(const Op& op) const { stream_->run(op); }

  template <class T = float>
  std::span<T> blank(Index size) {
    const Bytes bytes = arrays_.emplace_back(*device_, size * sizeof(T)).span();
    return {reinterpret_cast<T*>(bytes.data()), static_cast<size_t>(size)};
  }

  template <class T>
  void write(const std::vector<T>& values, std::span<T> to) const {
    stream_->copy(values, to);
    stream_->synchronize();
  }

  template <class T>
  std::span<T> upload(const std::vector<T>& values) {
    const std::span<T> to = blank<T>(std::ssize(values));
    write(values, to);
    return to;
  }

  // Rounded to the type, in rows of `columns`.
  Tensor matrix(const std::vector<float>& values, Index columns, DType type = DType::kFp32);
  std::vector<float> download(const ConstTensor& from) const { return read_back(*stream_, from); }

  template <class T>
  std::vector<std::remove_const_t<T>> download(std::span<T> from) const {
    return read_back(*stream_, from);
  }

 private:
  std::unique_ptr<Device> device_;
  std::vector<Buffer<std::byte>> arrays_;
  std::unique_ptr<Stream> stream_;
};

class OnBackend : public testing::TestWithParam<Backend>, public Bench {
 protected:
  OnBackend() : Bench(GetParam()) {}
};

inline std::ostream& operator<<(std::ostream& out, const Backend& backend) {
  return out << backend.name;
}

#define LOCKSTEP_TEST_ON(backends, Suite)                          \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(backends), \
                           testing::PrintToStringParamName())

}  // namespace lockstep::test
