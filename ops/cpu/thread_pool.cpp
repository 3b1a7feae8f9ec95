#include "ops/cpu/thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace lockstep::ops::cpu {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kFlushBits = 0x8040;
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushBits = 1 << 24;
std::uint64_t float_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr std::uint64_t kFlushBits = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t /*mode*/) {}
#endif

// Momentum decays into denormals, on which many CPUs are a hundred times slower. GPU kernels flush
// them too, so that replicas on unlike nodes stay equal.
class FlushDenormals {
 public:
  FlushDenormals() { set_float_mode(before_ | kFlushBits); }
  ~FlushDenormals() { set_float_mode(before_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  std::uint64_t before_ = float_mode();
};

// Ops follow each other within microseconds, so poll a few times before paying for a sleep.
void wait_for_change(const std::atomic<int>& value, int old) {
  for (int look = 0; look < 200 && value.load() == old; ++look) std::this_thread::yield();
  value.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { serve(); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Job& job) {
  const FlushDenormals flush;
  if (workers_.empty() || job.count <= 1 || in_progress_callback_) {
    for (Index task = 0; task < job.count; ++task) job.call(job.task, task);
    return;
  }
  job_ = job;
  next_task_ = 0;
  busy_workers_ = static_cast<int>(workers_.size());
  ++generation_;
  generation_.notify_all();
  take_tasks();
  for (int busy = busy_workers_; busy != 0; busy = busy_workers_)
    wait_for_change(busy_workers_, busy);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::call_progress() {
  if (std::this_thread::get_id() != caller_ || !progress_callback_) return;
  in_progress_callback_ = true;
  try {
    progress_callback_();
  } catch (...) {
    in_progress_callback_ = false;
    throw;
  }
  in_progress_callback_ = false;
}

void ThreadPool::take_tasks() {
  try {
    for (Index task = next_task_++; task < job_.count; task = next_task_++)
      job_.call(job_.task, task);
  } catch (...) {
    const std::lock_guard lock(error_mutex_);
    error_ = std::current_exception();
  }
}

void ThreadPool::serve() {
  const FlushDenormals flush;
  for (int seen = 0;; seen = static_cast<int>(seen + 1U)) {
    wait_for_change(generation_, seen);
    if (stopping_) return;
    take_tasks();
    if (--busy_workers_ == 0) busy_workers_.notify_one();
  }
}

}  // namespace lockstep::ops::cpu
