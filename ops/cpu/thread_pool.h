#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "ops/base/types.h"

namespace lockstep::ops::cpu {

// Runs numbered tasks on the calling thread and its workers, with denormals flushed. Which thread
// takes which task is left to chance, so tasks must be cut by shape and must not share outputs.
// If a task throws, the caller gets the exception once all workers have finished.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  template <class Task>
  void for_each(Index count, const Task& task) {
    run({count, &task,
         [](const void* erased, Index i) { (*static_cast<const Task*>(erased))(i); }});
  }

  // The calling thread runs the callback between its tasks. Jobs that it starts stay on that
  // thread.
  void set_progress_callback(const std::function<void()>& callback) {
    progress_callback_ = callback;
  }

  template <class Task>
  void for_each_with_progress(Index count, const Task& task) {
    for_each(count, [&](Index i) {
      task(i);
      call_progress();
    });
  }

  // Calls task(range) for consecutive ranges of `tile` that cover 0 .. length-1.
  template <class Task>
  void for_tiles(Index length, Index tile, const Task& task) {
    for_each(ceil_div(length, tile), [&](Index i) {
      task(Range{i * tile, std::min(length, (i + 1) * tile)});
    });
  }

 private:
  struct Job {
    Index count;
    const void* task;
    void (*call)(const void*, Index);
  };

  void run(const Job& job);
  void take_tasks();
  void serve();
  void call_progress();

  Job job_{};
  std::function<void()> progress_callback_;
  std::thread::id caller_ = std::this_thread::get_id();
  bool in_progress_callback_ = false;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  bool stopping_ = false;
  std::atomic<Index> next_task_{0};
  std::atomic<int> generation_{0};
  std::atomic<int> busy_workers_{0};
  std::vector<std::thread> workers_;
};

}  // namespace lockstep::ops::cpu
