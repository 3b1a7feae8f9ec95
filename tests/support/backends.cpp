#include "tests/support/backends.h"

#include <hwy/highway.h>

namespace lockstep::test {

std::vector<Backend> every_backend() {
  std::vector<Backend> backends;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    backends.push_back({hwy::TargetName(target), target});
  }
  return backends;
}

std::vector<Backend> every_device() { return {{"Cpu"}}; }

Bench::Bench(const Backend& backend, int threads)
    : device_(make_cpu_device(threads)), stream_(device_->make_stream()) {
  hwy::SetSupportedTargetsForTest(backend.vector_target);
}

Bench::~Bench() {
  stream_->synchronize();
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace lockstep::test
