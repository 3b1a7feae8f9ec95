#pragma once

#include <future>
#include <utility>

#include "collectives/outer/exchange.h"

// The outer loop of local steps (DiLoCo, arXiv 2311.08105), on plain arrays in host memory.
//
// Each worker trains its own copy of the weights. In a *round*, each sends an *update*: how far its
// copy has moved from the *shared weights*. All take the mean of the updates, weighted by their
// samples, and move the shared weights by a Nesterov step along it. A round runs on a thread of its
// own while the workers go on, and then each worker *merges*: it takes the new shared weights, plus
// how far it has moved meanwhile.
//
// Every operation on the shared weights is one that IEEE 754 rounds exactly, in an order that the
// tensors' shapes fix. So they have the same bits on any machine, with any number of threads.
namespace lockstep::outer {

// Who took part in a round. The updates have no bytes.
struct RoundRecord {
  Index round;
  std::vector<Update> members;

  // Whether no member will take another step.
  bool ends_run() const;
};

class Loop {
 public:
  // One of this process's.
  struct Worker {
    int number;
    std::vector<float> sent;       // Its weights as they go into a round.
    std::vector<float> remainder;  // What the sparse codec has left out so far.
    Index samples = 0;
    bool is_last = false;
  };

  // Everything starts as zeros. The first two, which are the exchange's too, must outlive it.
  Loop(const Layout& layout, Signals& signals, std::unique_ptr<Exchange> exchange,
       std::span<const int> workers);
  ~Loop() { cancel(); }
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  // The state. While a round is under way, only its thread may touch it.
  Floats weights() { return weights_; }
  Floats momentum() { return momentum_; }
  std::span<Worker> workers() { return workers_; }
  Index round() const { return round_; }  // The last that has moved the weights.
  void set_round(Index round) { round_ = round; }
  std::string digest() const;

  // These two return at once. The first sends the workers' updates for the next round. Both then
  // follow any rounds that have closed without this process.
  void start();
  void catch_up();
  // Like `start`, but it changes no state, and leaves the would-be weights in the first `sent`.
  void start_trial();
  // Runs other work that may wait for the exchange, such as joining a run, in place of a round.
  void launch(std::function<void()> work);
  // Returns whether nothing is under way any more. If a round has failed, it throws that error,
  // and the state is as before that round.
  bool wait(double seconds);
  // Gives up a round that waits for a store. One between ranks is waited for.
  void cancel();
  std::vector<RoundRecord> take_records() { return std::exchange(records_, {}); }

  // `values` are those of a worker's weights from index `first` on.
  void merge(const Worker& worker, Index first, Floats values) const;

 private:
  void displacement(const Worker& worker, const Piece& piece, Floats out) const;
  Update update_of(const Worker& worker) const;
  void take_round(bool sends, bool is_trial);
  void follow_others();
  void keep_remainder(Worker& worker, const Update* update, const Piece& piece, Floats scratch);
  void step(const Piece& piece, ConstFloats mean, Floats momentum, Floats weights) const;

  const Layout& layout_;
  Signals& signals_;
  std::unique_ptr<Exchange> exchange_;
  std::vector<float> weights_;
  std::vector<float> momentum_;
  std::vector<Worker> workers_;
  Index round_ = 0;
  std::vector<RoundRecord> records_;
  std::future<void> under_way_;
};

}  // namespace lockstep::outer
