#include <gtest/gtest.h>

#include <set>

#include "src/diagnose/selftest/checks.h"
#include "src/diagnose/selftest/trials.h"

namespace lockstep::test {
namespace {

TEST(Selftest, HasACheckForEveryOp) {
  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  std::set<size_t> kinds;
  for (const selftest::KernelCheck& check : selftest::kernel_checks()) {
    selftest::Workbench bench(*cpu, 2, 2);
    kinds.insert(check.prepare(bench).op.index());
  }
  EXPECT_EQ(kinds.size(), std::variant_size_v<Op>);
}

// Like a kernel whose grid ends at 65,535 rows.
class ShortDropout : public Stream {
 public:
  explicit ShortDropout(std::unique_ptr<Stream> sound) : sound_(std::move(sound)) {}

  void run(const Op& op) override {
    Op spoiled = op;
    if (auto* dropout = std::get_if<ops::Dropout>(&spoiled)) {
      dropout->out = dropout->out.row_range({0, std::min<Index>(dropout->out.rows, 65535)});
    }
    sound_->run(spoiled);
  }
  void record(Event& /*event*/) override {}
  void wait(Event& /*event*/) override {}
  void synchronize() override {}

 private:
  std::unique_ptr<Stream> sound_;
};

class FaultyDevice : public Device {
 public:
  std::string model() const override { return "faulty"; }
  std::string description() const override { return model(); }
  bool is_host() const override { return true; }
  Index available_bytes() const override { return cpu_->available_bytes(); }
  std::unique_ptr<Stream> make_stream(Priority /*priority*/) override {
    return std::make_unique<ShortDropout>(cpu_->make_stream());
  }
  std::unique_ptr<Event> make_event() override { return cpu_->make_event(); }
  void* allocate(Index bytes, Memory memory) override { return cpu_->allocate(bytes, memory); }
  void release(void* pointer, Memory memory) noexcept override { cpu_->release(pointer, memory); }

 private:
  std::unique_ptr<Device> cpu_ = make_cpu_device(1);
};

TEST(Selftest, FindsTheOneKernelThatIsWrong) {
  FaultyDevice device;
  int failed = 0;
  selftest::check_kernels(device, 0, {}, [&](const selftest::Finding& finding) {
    EXPECT_EQ(finding.holds(), !finding.name.starts_with("dropout"))
        << finding.name << " " << finding.error;
    failed += finding.holds() ? 0 : 1;
  });
  EXPECT_GT(failed, 0);
}

}  // namespace
}  // namespace lockstep::test
