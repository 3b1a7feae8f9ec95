#include "ops/device.h"

#include <hwy/targets.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <numeric>

#include "ops/base/error.h"
#include "ops/base/machine.h"
#include "ops/base/text.h"
#include "ops/base/trace.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/packed_weights.h"

namespace lockstep::ops::cpu {

void run(ThreadPool& /*pool*/, const Zero& op) {
  if (!op.bytes.empty()) std::memset(op.bytes.data(), 0, op.bytes.size());
}

void run(ThreadPool& /*pool*/, const Copy& op) {
  if (!op.from.empty()) std::memcpy(op.to.data(), op.from.data(), op.from.size());
}

void run(ThreadPool& pool, const ScaleBytes& op) {
  pool.for_tiles(op.out.size(), kTaskValues, [&](Range some) {
    for (Index i = some.begin; i < some.end; ++i) op.out.get<float>()[i] = op.at(i);
  });
}

void run_part(ThreadPool& pool, const Op& op) {
  std::visit(
      [&](const auto& chosen) {
        if constexpr (requires { run(pool, chosen); }) run(pool, chosen);
      },
      op);
}

bool uses_plain_kernels() {
  return vector_target() == hwy::TargetName(HWY_SCALAR) ||
         vector_target() == hwy::TargetName(HWY_EMU128);
}

namespace {

class CpuStream : public Stream {
 public:
  CpuStream(ThreadPool& pool, Trace* inherited) : pool_(pool) { trace = inherited; }
  void run(const Op& op) override {
    const TraceSpan span(*this, op);
    std::visit([this](const auto& chosen) { this->execute(chosen); }, op);
  }
  void record(Event& /*event*/) override {}
  void wait(Event& /*event*/) override {}
  void synchronize() override {}

 private:
  template <class Chosen>
  void execute(const Chosen& op) {
    cpu::run(pool_, op);
  }

  void execute(const Matmul& op) { cpu::run(pool_, op, &packed_weights_); }

  void execute(const Convolve& op) { cpu::run(pool_, op, packed_weights_); }

  ThreadPool& pool_;
  PackedWeights packed_weights_;
};

class CpuDevice : public Device {
 public:
  explicit CpuDevice(int threads) : pool_(threads) {}

  std::string model() const override {
    return fmt::format("{} ({})", processor_name(), vector_target());
  }
  std::string description() const override {
    return fmt::format("{}, {}", model(), count_of(pool_.threads(), "thread"));
  }
  bool is_host() const override { return true; }
  bool multiplies(DType type) const override { return multiplied_as(type) == type; }
  Index available_bytes() const override { return available_host_bytes(); }

  // Each kind of op has scratch of its own, which grows to its largest need.
  Index workspace_bytes(std::span<const Op> ops) override {
    std::array<Index, std::variant_size_v<Op>> of_kinds{};
    for (const Op& op : ops) {
      std::visit(
          [&](const auto& chosen) {
            if constexpr (requires { scratch_bytes(chosen, 1); }) {
              of_kinds[op.index()] =
                  std::max(of_kinds[op.index()], scratch_bytes(chosen, pool_.threads()));
            }
          },
          op);
    }
    return std::accumulate(of_kinds.begin(), of_kinds.end(), Index{0});
  }

  std::unique_ptr<Stream> make_stream(Priority /*priority*/) override {
    return std::make_unique<CpuStream>(pool_, trace);
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<ReachedEvent>(); }

  void set_progress_callback(const std::function<void()>& callback) override {
    pool_.set_progress_callback(callback);
  }

  void* allocate(Index bytes, Memory /*memory*/) override {
    // A matrix product walks down columns, which with small pages misses the TLB at every row.
    constexpr Index kHugePage = Index{2} << 20;
    constexpr Index kCacheLine = 64;
    const bool huge = bytes >= kHugePage;
    void* pointer = nullptr;
    if (posix_memalign(&pointer, huge ? kHugePage : kCacheLine, bytes) != 0) {
      fail("out of memory: {} more is needed. Use a smaller model, --batch or --micro-batch.",
           format_bytes(static_cast<double>(bytes)));
    }
    if (huge) madvise(pointer, bytes, MADV_HUGEPAGE);
    return pointer;
  }
  void release(void* pointer, Memory /*memory*/) noexcept override { std::free(pointer); }

 private:
  ThreadPool pool_;
};

}  // namespace
}  // namespace lockstep::ops::cpu

std::unique_ptr<lockstep::Device> lockstep::make_cpu_device(int threads) {
  return std::make_unique<ops::cpu::CpuDevice>(threads);
}

lockstep::PlainCpuKernels::PlainCpuKernels() {
  hwy::SetSupportedTargetsForTest(HWY_SCALAR | HWY_EMU128);
}
lockstep::PlainCpuKernels::~PlainCpuKernels() { hwy::SetSupportedTargetsForTest(0); }
