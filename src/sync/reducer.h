#pragma once

#include "collectives/connect.h"
#include "src/infer/replica.h"
#include "src/sync/vote.h"

namespace lockstep {

// Squared norms of a gradient's coded region, and of the rest, whose noise is negligible.
struct GradientSquares {
  double coded = 0;
  double exact = 0;
};

// Sums the shards' gradients in buckets, each of which leaves as soon as the backward pass has
// finished it. The exchange has a stream of its own.
class Reducer {
 public:
  Reducer(const World& world, Backend backend, Replica& replica, const ExchangePlan& plan,
          Voter* voter);
  ~Reducer();
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  // A pass carries one shard from each rank. Its norms are added to `squares`, on the device.
  void begin_pass(int pass, Key step_key, GradientSquares* squares);
  // As GradientReady.
  void add(const Parameter& ready);
  // All of it is final.
  void add_rest();
  // Keeps the exchange moving while the host waits for the device.
  void progress_until(Event& event);
  // After this, work on the replica's stream may read the sum and overwrite the gradient.
  void finish_pass();

  // `coded_squares` is the sum of what all shards found in that region.
  SummedGradient sum(double coded_squares, bool with_norm);

  bool adds_noise() const { return correction_.noise > 0 || correction_.weight < 1; }
  const std::string& transport() const { return connection_.transport; }
  Index bytes_sent() const { return connection_.allreduce->bytes_sent(); }
  Index bytes_per_step(Codec codec) const;

 private:
  void measure(Range bucket, double* squares);
  void send(const Method& method, Range bucket);
  Floats output() const {
    return separate_sum_.size() > 0 ? separate_sum_.span() : parameters_.gradient();
  }

  ExchangePlan plan_;
  NormCorrection correction_;
  const Parameters& parameters_;
  Device& device_;
  Voter* voter_;  // Null unless the codec is a vote.
  Stream& compute_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Event> bucket_ready_;
  std::unique_ptr<Event> summed_;
  Buffer<float> separate_sum_;  // With several passes, the gradient cannot hold the sum.
  Buffer<double> sum_squares_;
  Connection connection_;

  int pass_ = 0;
  Key key_;
  GradientSquares* squares_ = nullptr;
  Index sent_end_ = 0;
};

}  // namespace lockstep
