#pragma once

#include "src/optim/optimizer.h"
#include "src/sync/exchange_plan.h"

namespace lockstep {

// The codecs square a rotated block's values in fp32, which would overflow not far above this.
constexpr double kLargestSquares = 1e24;

// Squared norms of a gradient's coded region, and of the rest, whose noise is negligible.
struct GradientSquares {
  double compressed = 0;
  double fp32 = 0;
};

// Sums the shards' gradients in buckets, each of which leaves as soon as the backward pass has
// finished it.
class Reducer {
 public:
  Reducer(const ProcessGroup& group, Backend backend, const ExchangePlan& plan,
          Parameters& parameters, Device& device, Stream& compute,
          std::function<bool()> other_progress = {});
  ~Reducer() { device_.set_progress_callback({}); }
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  // A turn carries one shard from each rank. Its norms are added to `squares`, on the device.
  void begin_turn(int turn, Key step_key, GradientSquares* squares);
  // Called when a parameter's gradient is final. Sends its bucket if that completes one.
  void add(const Parameter& ready);
  // Sends the remaining buckets, after the backward pass.
  void add_rest();
  // Keeps the exchange moving while the host waits for the device.
  void progress_until(Event& event);
  // After this, work on the compute stream may read the sum and overwrite the gradient.
  void finish_turn();

  // The sum of the last step. Its norm needs the shards' squared norms in the coded region.
  SummedGradient sum() const { return {output()}; }
  SummedGradient sum_with_norm(double compressed_squares);

  bool adds_noise() const { return correction_.noise > 0 || correction_.weight < 1; }
  const Communicator& communicator() const { return communicator_; }
  Index bytes_per_step(Codec codec) const;

  // If set, it may rewrite each bucket of the gradient just before that is sent.
  std::function<void(Range)> before_send;

 private:
  bool progress();
  void measure(Range bucket, double* squares);
  void send(const Method& method, Range bucket);
  Floats output() const {
    return separate_sum_.size() > 0 ? separate_sum_.span() : parameters_.gradient();
  }

  ExchangePlan plan_;
  NormCorrection correction_;
  const Parameters& parameters_;
  Device& device_;
  Stream& compute_;
  Buffer<float> separate_sum_;  // With several turns, the gradient cannot hold the sum.
  Buffer<double> sum_squares_;
  Communicator communicator_;
  std::function<bool()> other_progress_;
  std::optional<Communicator::Handle> under_way_;

  int turn_ = 0;
  Key key_;
  GradientSquares* squares_ = nullptr;
  Index sent_end_ = 0;
};

}  // namespace lockstep
