#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "ops/base/types.h"
#include "ops/op.h"

namespace lockstep {

class Trace;

// A point in a stream's work. One that was never recorded counts as reached.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool reached() = 0;
  virtual void synchronize() = 0;
  // Both events must come from make_timed_event, and must have been reached.
  virtual double seconds_since(Event& /*earlier*/) { return 0; }
};

// The event of a device whose ops are complete when `run` returns.
class ReachedEvent : public Event {
 public:
  bool reached() override { return true; }
  void synchronize() override {}
};

// Runs ops in order, perhaps long after `run` has returned. Work on different streams is ordered
// only by events.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void run(const Op& op) = 0;
  virtual void record(Event& event) = 0;
  // Later work on this stream starts after the event's latest record.
  virtual void wait(Event& event) = 0;
  virtual void synchronize() = 0;

  template <class T>
  void copy(std::span<const std::type_identity_t<T>> from, std::span<T> to) {
    run(ops::Copy{std::as_bytes(from), std::as_writable_bytes(to.first(from.size()))});
  }

  template <class T>
  void zero(std::span<T> values) {
    run(ops::Zero{std::as_writable_bytes(values)});
  }

  Trace* trace = nullptr;
};

enum class Memory {
  kDevice,  // Only ops may touch it.
  kHost,    // Host code may touch it, and streams copy it without blocking.
};

// Where streams compete for the device, those of high priority go first.
enum class Priority { kNormal, kHigh };

// The outcome of checking a cuBLASLt or cuDNN plan for an op.
struct PlanCheck {
  std::string name;       // name_of(op)
  std::string fault;      // Why the op stays on the fallback. Empty if it uses the plan.
  bool is_wrong = false;  // A plan exists, but gave wrong or nondeterministic results.
};

class Device {
 public:
  virtual ~Device() = default;

  virtual std::string model() const = 0;  // Equal models give equal bits.
  virtual std::string description() const = 0;
  // Whether its memory is the host's, and its ops are complete when `run` returns.
  virtual bool is_host() const = 0;
  virtual bool is_meta() const { return false; }  // See ops/meta_device.h.
  // Whether it has instructions to multiply that type. A CPU can emulate them; a GPU cannot.
  virtual bool multiplies(DType /*type*/) const { return true; }
  virtual Index available_bytes() const = 0;
  // The memory that a stream takes for itself to run these ops, whose tensors are not touched.
  virtual Index workspace_bytes(std::span<const Op> /*ops*/) { return 0; }

  virtual std::unique_ptr<Stream> make_stream(Priority priority = Priority::kNormal) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;

  // These three trace a GPU. Labels nest, and show in the vendor's profiler, as NVTX ranges do.
  virtual std::unique_ptr<Event> make_timed_event() { return make_event(); }
  virtual void begin_label(const char* /*name*/) {}
  virtual void end_label() {}

  // A device that computes on the calling thread calls `callback` about every millisecond during
  // matrix products. The callback may run any op but a product. An empty one turns this off.
  virtual void set_progress_callback(const std::function<void()>& /*callback*/) {}

  // While the host waits for the device, it calls each owner's `check`, which may throw. Passing an
  // empty `check` removes that owner's.
  virtual void check_while_waiting(const void* /*owner*/, const std::function<void()>& /*check*/) {}

  // Asks the device's libraries for a plan for each product, convolution and attention in `ops`,
  // and compares it with the fallback on random operands. Later ops with the same name_of() use the
  // plans that agreed. The ops' own tensors are neither read nor written.
  virtual std::vector<PlanCheck> adopt_plans(std::span<const Op> /*ops*/) { return {}; }
  virtual void drop_plan(const std::string& /*name*/) {}

  // Use Buffer in place of these. The contents of new memory are undefined.
  virtual void* allocate(Index bytes, Memory memory) = 0;
  virtual void release(void* pointer, Memory memory) noexcept = 0;

  Trace* trace = nullptr;  // New streams inherit it.
};

std::unique_ptr<Device> make_cpu_device(int threads);

// While one exists, all CPU devices use scalar kernels, as a reference for the vector ones.
class PlainCpuKernels {
 public:
  PlainCpuKernels();
  ~PlainCpuKernels();
  PlainCpuKernels(const PlainCpuKernels&) = delete;
  PlainCpuKernels& operator=(const PlainCpuKernels&) = delete;
};

}  // namespace lockstep
