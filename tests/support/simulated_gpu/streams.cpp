#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "ops/base/clock.h"
#include "tests/support/simulated_gpu/machine.h"

namespace simulated {

// For each stream, the last of its work that is known to come before.
using Clock = std::vector<WorkNumber>;

struct Work {
  WorkNumber number;
  Clock after;
  std::function<void()> body;  // Empty: it never ends.
};

}  // namespace simulated

struct CUstream_st {  // NOLINT(readability-identifier-naming): CUDA's name.
  size_t slot;
  simulated::Clock clock;
  std::deque<simulated::Work> pending;
  int queries = 0;
};

struct CUevent_st {  // NOLINT(readability-identifier-naming)
  simulated::Clock clock;
  bool timed = false;
  std::shared_ptr<double> time;
  int queries = 0;
};

namespace simulated {
namespace {

std::vector<std::unique_ptr<CUstream_st>> streams;  // Null where a slot is free.
std::vector<std::uint16_t> slot_of_work{0};
Clock host_clock;
const Work* running = nullptr;
bool memory_is_open = false;

void join(Clock& clock, const Clock& other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

CUstream_st& checked(cudaStream_t stream) {
  require(stream != nullptr, "the default stream is used");
  require(std::ranges::count(streams, stream, &std::unique_ptr<CUstream_st>::get) == 1,
          "a stream was destroyed");
  return *stream;
}

// Runs the work that a clock names, and no other.
bool run_all_of(const Clock& clock) {
  bool done = true;
  for (size_t slot = clock.size(); done && slot-- > 0;) {
    if (streams[slot] == nullptr) continue;
    std::deque<Work>& pending = streams[slot]->pending;
    while (done && !pending.empty() && pending.front().number <= clock[slot]) {
      if (!std::exchange(memory_is_open, true)) open_device_memory(true);
      done = run_all_of(pending.front().after) && pending.front().body;
      if (done) {
        running = &pending.front();
        running->body();
        pending.pop_front();
      }
    }
  }
  return done;
}

bool run_up_to(const Clock& clock) {
  const bool done = run_all_of(clock);
  if (std::exchange(memory_is_open, false)) open_device_memory(false);
  return done;
}

// The first query finds the work not yet done, as it mostly would be.
cudaError_t query(const Clock& clock, int& queries) {
  if ((queries++ == 0 && !clock.empty()) || !run_up_to(clock)) return cudaErrorNotReady;
  join(host_clock, clock);
  return cudaSuccess;
}

}  // namespace

void enqueue(cudaStream_t stream, std::function<void()> work) {
  CUstream_st& own = checked(stream);
  join(own.clock, host_clock);
  const auto number = static_cast<WorkNumber>(slot_of_work.size());
  slot_of_work.push_back(own.slot);
  own.pending.push_back({number, own.clock, std::move(work)});
  own.clock.resize(std::max(own.clock.size(), own.slot + 1));
  own.clock[own.slot] = number;
  own.queries = 0;
}

void stall_for_ever(cudaStream_t stream) { enqueue(stream, {}); }

bool drain(cudaStream_t stream) { return run_up_to(checked(stream).clock); }

void drain_and_join(cudaStream_t stream) {
  require(drain(stream), "the host would wait for ever, with no deadline");
  join(host_clock, stream->clock);
}

void drain_and_join_all() {
  for (const auto& stream : streams) {
    if (stream != nullptr) drain_and_join(stream.get());
  }
}

WorkNumber running_work() { return running->number; }

bool is_ordered_before_running_work(WorkNumber earlier) {
  const size_t slot = slot_of_work[earlier];
  return slot < running->after.size() && earlier <= running->after[slot];
}

}  // namespace simulated

using namespace simulated;

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  identity_of_current_gpu();
  const size_t slot =
      std::ranges::find(streams, nullptr, &std::unique_ptr<CUstream_st>::get) - streams.begin();
  streams.resize(std::max(streams.size(), slot + 1));
  streams[slot] = std::make_unique<CUstream_st>(CUstream_st{slot});
  *stream = streams[slot].get();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  drain_and_join(stream);
  streams[stream->slot].reset();
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return query(checked(stream).clock, stream->queries);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  join(checked(stream).clock, event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{.timed = (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->timed) {
    event->time = std::make_shared<double>(-1);
    enqueue(stream, [time = event->time] { *time = lockstep::now(); });
  }
  event->clock = checked(stream).clock;
  event->queries = 0;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event->clock, event->queries); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->time || !end->time) return cudaErrorInvalidResourceHandle;
  if (*start->time < 0 || *end->time < 0) return cudaErrorNotReady;
  *milliseconds = static_cast<float>(1e3 * (*end->time - *start->time));
  return cudaSuccess;
}
