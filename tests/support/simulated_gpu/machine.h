#pragma once

#include <fmt/format.h>

#include <cstdlib>
#include <functional>
#include <string>

#include "tests/support/simulated_gpu/threads.h"

// What the parts of the simulated GPU share.
namespace simulated {

[[noreturn]] inline void fault(const std::string& cause) {
  fmt::print(stderr, "simulated GPU: {}\n", cause);
  std::_Exit(70);
}

inline void require(bool holds, const char* otherwise) {
  if (!holds) fault(otherwise);
}

inline long setting(const char* name, long fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : std::strtol(text, nullptr, 10);
}

// runtime.cpp
std::string identity_of_current_gpu();

// streams.cpp. Work is numbered from 1 in the order given.
using WorkNumber = std::uint32_t;
void enqueue(cudaStream_t stream, std::function<void()> work);
void stall_for_ever(cudaStream_t stream);
bool drain(cudaStream_t stream);           // False if it is stalled.
void drain_and_join(cudaStream_t stream);  // As when the host waits.
void drain_and_join_all();
WorkNumber running_work();
bool is_ordered_before_running_work(WorkNumber earlier);

// launches.cpp. For work that a real GPU would launch.
void enqueue(cudaStream_t stream, const Launch& launch, std::function<void()> work);
bool only_counts();  // Then no such work runs.
bool is_named_by(const char* variable, const std::string& name);
float spoiled(const std::string& name, float result);  // For one result of a library's call.

// memory.cpp
enum class Place { kPageable, kPinned, kDevice };
enum class Use { kRead, kWrite, kCopy };  // A copy may read what was never written.
Place place_of(const void* pointer);
void* allocate_device(size_t bytes);  // Null if it is full.
void release_device(void* pointer);
size_t device_bytes_free();
void note_pinned(void* pointer, size_t bytes);  // 0 bytes: it is freed.
void open_device_memory(bool open);
// Checks and notes an access to device memory by the running work.
void touch(const void* pointer, size_t bytes, Use use);
// So far. Within a piece of work, a byte counts once for being read and once for being written.
size_t bytes_touched();

// Who is running in a kernel. A phase lasts from one barrier of a block to the next.
struct Toucher {
  const Kernel* kernel = nullptr;  // Null: no kernel is.
  const char* stack = nullptr;
  const char* stack_end = nullptr;
  std::uint32_t block_first_phase = 0;
  std::uint32_t phase = 0;
  std::uint32_t thread = 0;
};
// Other threads of the host may run instrumented copies of inline functions while a kernel runs.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local Toucher toucher;

}  // namespace simulated
