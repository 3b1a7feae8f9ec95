// Logs launches, and spoils the results of libraries where a test asks for that.
#include <fstream>
#include <utility>

#include "tests/support/simulated_gpu/machine.h"

namespace simulated {
namespace {

void write_line(const Launch& launch, double touched) {
  static const char* const path = std::getenv("SIMULATED_LOG");
  if (path == nullptr) return;
  static std::ofstream file(path);
  file << fmt::format(R"({{"name": "{}", "launches": {}, "bytes": {}, "touched": {}, )"
                      R"("aligned": {}, "workspace": {}}})",
                      launch.name, launch.count, launch.bytes, touched, launch.is_aligned,
                      launch.workspace)
       << std::endl;
}

}  // namespace

bool only_counts() {
  static const bool counts = setting("SIMULATED_COUNT_ONLY", 0) != 0;
  return counts;
}

void enqueue(cudaStream_t stream, const Launch& launch, std::function<void()> work) {
  if (only_counts()) return write_line(launch, 0);
  enqueue(stream, [launch, work = std::move(work)] {
    const size_t before = bytes_touched();
    work();
    write_line(launch, static_cast<double>(bytes_touched() - before));
  });
}

bool is_named_by(const char* variable, const std::string& name) {
  const char* value = std::getenv(variable);
  return value != nullptr && name.starts_with(value);
}

float spoiled(const std::string& name, float result) {
  static int calls = 0;
  if (is_named_by("SIMULATED_WRONG", name)) return result + 1;
  return is_named_by("SIMULATED_UNSTEADY", name) && ++calls % 2 == 0 ? result + 0x1p-5F : result;
}

}  // namespace simulated
