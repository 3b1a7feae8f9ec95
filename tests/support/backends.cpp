#include "tests/support/backends.h"

#include <hwy/highway.h>

#include "ops/gpu.h"

namespace lockstep::test {

std::vector<Backend> every_backend() {
  std::vector<Backend> backends = every_device();
  backends.erase(backends.begin());
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    backends.push_back({hwy::TargetName(target), target});
  }
  return backends;
}

std::vector<Backend> every_device() {
  if (find_gpus().gpus.empty()) return {{"Cpu"}};
  return {{"Cpu"}, {"Gpu", 0, true}};
}

Bench::Bench(const Backend& backend, int threads)
    : device_(backend.gpu ? make_cuda_device(find_gpus().gpus.at(0), {60})
                          : make_cpu_device(threads)),
      stream_(device_->make_stream()) {
  hwy::SetSupportedTargetsForTest(backend.vector_target);
}

Tensor Bench::matrix(const std::vector<float>& values, Index columns, DType type) {
  std::vector<std::byte> bytes(values.size() * element_bytes(type));
  const Tensor on_host(bytes.data(), type, 1, std::ssize(values));
  for (Index i = 0; i < on_host.size(); ++i) on_host.write(0, i, values[i]);
  return {upload(bytes).data(), type, on_host.size() / columns, columns};
}

Bench::~Bench() {
  stream_->synchronize();
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace lockstep::test
