#include "src/checkpoint/saver.h"

#include "ops/base/clock.h"
#include "src/job/together.h"
#include "src/train/carried_state.h"

namespace lockstep {
namespace {

void check_finite(const io::Checkpoint& checkpoint, Index step) {
  for (const io::NamedArray& array : checkpoint.arrays) {
    std::uint32_t largest = 0;
    for (const float value : array.values)
      largest = std::max(largest, bits_of(value) & kMagnitudeMask);
    if (largest >= kInfinityBits)
      fail("training diverged: /{} is not finite after step {}, and was not saved. Lower --lr.",
           array.path, step);
  }
}

// Names a rank outside the majority, if there is one.
void check_replicas(const World& world, const std::string& digest, Index step) {
  const std::vector<std::string> all = world.gather(digest);
  std::vector<std::string> sorted = all;
  std::ranges::sort(sorted);
  const auto is_usual = [&](const std::string& other) {
    return other == sorted[sorted.size() / 2];
  };
  const auto odd = std::ranges::find_if_not(all, is_usual);
  if (odd == all.end()) return;
  throw SharedError(
      ExitStatus::kFailed,
      fmt::format(
          "at step {} the weights on {} differ from those on {}, and were not saved. Suspect its "
          "hardware, and run lockstep selftest.",
          step, rank_name(world, static_cast<int>(odd - all.begin())),
          rank_name(world, static_cast<int>(std::ranges::find_if(all, is_usual) - all.begin()))));
}

}  // namespace

Saver::Saver(const World& world, const TrainSettings& settings, Setup& setup, MetricsLog* metrics)
    : world_(world), settings_(settings), setup_(setup), metrics_(metrics), saved_at_(now()) {
  if (!world.is_leader()) return;
  std::vector<std::string> hosts(world.size());
  for (int rank = 0; rank < world.size(); ++rank) hosts[rank] = world.host(rank);
  const ExchangePlan& plan = setup.run().plan;
  const Reducer& reducer = setup.stepper().reducer();
  const Index saved = plan.exchanges() ? reducer.bytes_per_step(Codec::kFp32) -
                                             reducer.bytes_per_step(plan.coded.codec)
                                       : 0;
  starts_.emplace(setup.folder() / "starts.json", setup.run(), std::move(hosts),
                  static_cast<double>(saved));
}

io::Checkpoint Saver::weights() const {
  io::Checkpoint checkpoint;
  const Parameters& parameters = setup_.replica().model.parameters();
  parameters.save(*setup_.replica().stream, parameters.values(), "model", checkpoint);
  return checkpoint;
}

std::string Saver::weights_digest() const {
  std::string digest = weights().weights_digest();
  check_replicas(world_, digest, setup_.run().position.step);
  return digest;
}

void Saver::save() {
  const TraceSpan span(setup_.trace(), Activity::kCheckpoint, "checkpoint");
  wait();  // So that there is never more than one snapshot.
  saved_at_ = now();
  io::Checkpoint checkpoint = weights();
  if (world_.size() > 1)
    check_replicas(world_, checkpoint.weights_digest(), setup_.run().position.step);
  if (const Voter* voter = setup_.stepper().voter()) voter->save(checkpoint);
  save_carried(world_, setup_.run().plan, setup_.replica().model, *setup_.replica().stream,
               settings_.batch, checkpoint);
  const std::vector<StepTimes> times = world_.gather(setup_.stepper().times());
  by_leader(world_, [&] {
    setup_.stepper().optimizer().save(checkpoint);
    setup_.folder().lease().check();
    metrics_->flush();
    writing_ = std::async(
        std::launch::async, [this, times, run = setup_.run(), snapshot = std::move(checkpoint),
                             start = saved_at_]() mutable {
          io::Checkpoint own = std::move(snapshot);
          check_finite(own, run.position.step);
          run.write_to(own);
          metrics_->sync();
          setup_.folder().save(own, run.position.step, run.position.is_best());
          starts_->write(run.position.step, times, [this] { setup_.folder().lease().check(); });
          return now() - start;
        });
  });
}

void Saver::join() {
  if (writing_.valid()) longest_save_ = std::max(longest_save_, writing_.get());
}

void Saver::wait() {
  by_leader(world_, [this] { join(); });
}

void Saver::check() {
  setup_.folder().lease().check_cheaply();
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    join();
}

double Saver::seconds_since_save() const { return now() - saved_at_; }

}  // namespace lockstep
