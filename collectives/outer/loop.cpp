#include "collectives/outer/loop.h"

#include <algorithm>
#include <utility>

#include "ops/base/digest.h"

namespace lockstep::outer {
namespace {

// Carrying all that was left out does worse, since it goes stale.
constexpr float kCarriedShare = 0.9F;

const Update* update_from(const Gathered& all, int worker) {
  const auto found = std::ranges::find(all.updates, worker, &Update::worker);
  return found == all.updates.end() ? nullptr : &*found;
}

}  // namespace

bool RoundRecord::ends_run() const { return std::ranges::all_of(members, &Update::is_last); }

Loop::Loop(const Layout& layout, Signals& signals, std::unique_ptr<Exchange> exchange,
           std::span<const int> workers)
    : layout_(layout),
      signals_(signals),
      exchange_(std::move(exchange)),
      weights_(layout.values()),
      momentum_(layout.values()) {
  for (const int number : workers)
    workers_.push_back({number, std::vector<float>(layout.values()),
                        std::vector<float>(layout.rule().is_sparse() ? layout.values() : 0)});
}

std::string Loop::digest() const { return Digest().add(std::as_bytes(std::span(weights_))).hex(); }

void Loop::start() {
  launch([this] {
    take_round(true, false);
    follow_others();
  });
}

void Loop::catch_up() {
  launch([this] { follow_others(); });
}

void Loop::start_trial() {
  launch([this] { take_round(true, true); });
}

void Loop::launch(std::function<void()> work) {
  if (under_way_.valid()) fail("a round is still under way.");
  signals_.is_awaited = false;
  under_way_ = std::async(std::launch::async, std::move(work));
}

bool Loop::wait(double seconds) {
  if (!under_way_.valid()) return true;
  if (seconds > 0) signals_.is_awaited = true;
  if (under_way_.wait_for(std::chrono::duration<double>(seconds)) != std::future_status::ready)
    return false;
  under_way_.get();
  return true;
}

void Loop::cancel() {
  if (!under_way_.valid()) return;
  signals_.set_cancelled(true);
  std::exchange(under_way_, {}).wait();
  signals_.set_cancelled(false);
}

void Loop::merge(const Worker& worker, Index first, Floats values) const {
  const float* sent = worker.sent.data() + first;
  const float* shared = weights_.data() + first;
  for (size_t i = 0; i < values.size(); ++i) values[i] = values[i] - sent[i] + shared[i];
}

void Loop::displacement(const Worker& worker, const Piece& piece, Floats out) const {
  const Index first = piece.values.begin;
  for (size_t i = 0; i < out.size(); ++i) out[i] = worker.sent[first + i] - weights_[first + i];
  if (piece.sparse_share == 0) return;
  for (size_t i = 0; i < out.size(); ++i) out[i] += worker.remainder[first + i];
}

Update Loop::update_of(const Worker& worker) const {
  Update update{worker.number, worker.samples, worker.is_last};
  if (worker.samples == 0) return update;
  update.bytes.resize(layout_.bytes());
  std::atomic<bool> has_diverged = false;
  layout_.for_each([&](const Piece& piece, Floats values) {
    displacement(worker, piece, values);
    if (!are_moderate(values)) return void(has_diverged = true);
    layout_.encode(piece, round_ + 1, worker.number, values,
                   slice(Bytes(update.bytes), piece.bytes));
  });
  update.has_diverged = has_diverged;
  return update;
}

void Loop::take_round(bool sends, bool is_trial) {
  const Index round = round_ + 1;
  std::vector<Update> own;
  for (const Worker& worker : sends ? workers() : std::span<Worker>())
    own.push_back(update_of(worker));
  Gathered all = exchange_->gather(round, digest(), std::move(own));
  const std::vector<Term> terms = all.terms();
  layout_.for_each([&](const Piece& piece, Floats mean) {
    const Floats result = slice(is_trial ? Floats(workers_.front().sent) : weights(), piece.values);
    if (terms.empty()) {
      if (is_trial) std::ranges::copy(slice(weights(), piece.values), result.begin());
      return;
    }
    if (piece.sparse_share > 0 && !is_trial) {
      for (Worker& worker : workers_)
        keep_remainder(worker, sends ? update_from(all, worker.number) : nullptr, piece, mean);
    }
    if (all.mean.empty()) {
      std::vector<Term> filled = terms;
      for (Term& term : filled)
        term.wire = slice(ConstBytes(update_from(all, term.worker)->bytes), piece.bytes);
      layout_.mean(piece, round, filled, mean);
    } else {
      layout_.decode(piece, round, Layout::kMean, slice(ConstBytes(all.mean), piece.bytes), mean);
    }
    step(piece, mean, is_trial ? mean : slice(momentum(), piece.values), result);
  });
  if (is_trial) return;
  round_ = round;
  for (Update& update : all.updates) update.bytes = std::vector<std::byte>();
  if (records_.emplace_back(RoundRecord{round, std::move(all.updates)}).ends_run())
    exchange_->conclude(round, digest());
}

void Loop::follow_others() {
  for (Index last = exchange_->round_to_reach(round_); round_ < last;
       last = exchange_->round_to_reach(round_)) {
    while (round_ < last) take_round(false, false);
  }
}

// It goes by the update that counted, which after a restart may be an earlier attempt's.
void Loop::keep_remainder(Worker& worker, const Update* update, const Piece& piece,
                          Floats scratch) {
  const Floats remainder = slice(Floats(worker.remainder), piece.values);
  if (update == nullptr || update->samples == 0)
    return std::fill(remainder.begin(), remainder.end(), 0.0F);
  displacement(worker, piece, scratch);
  layout_.decode(piece, round_ + 1, worker.number, slice(ConstBytes(update->bytes), piece.bytes),
                 remainder);
  for (size_t i = 0; i < remainder.size(); ++i)
    remainder[i] = kCarriedShare * (scratch[i] - remainder[i]);
}

// Writes the new momentum and the new weights of a piece.
void Loop::step(const Piece& piece, ConstFloats mean, Floats momentum, Floats weights) const {
  const auto rate = static_cast<float>(piece.is_trained ? layout_.rule().rate : 1);
  const auto decay = static_cast<float>(piece.is_trained ? layout_.rule().momentum : 0);
  const Index first = piece.values.begin;
  for (size_t i = 0; i < mean.size(); ++i) {
    const float moved = mean[i];
    const float velocity = moved + decay * momentum_[first + i];
    weights[i] = weights_[first + i] + rate * (moved + decay * velocity);
    momentum[i] = velocity;
  }
}

}  // namespace lockstep::outer
