#include "src/job/stall_probe.h"

#include <thread>

namespace lockstep {
namespace {

constexpr double kProbeTickSeconds = 0.1;

}  // namespace

void StallProbe::connect(const ProcessGroup& job) {
  if (job.size() == 1) return;
  tag_ = job.reserve_tags();
  network_ = job.network();
  rank_ = job.rank();
  peers_.resize(job.size());
  for (int peer = 0; peer < job.size(); ++peer) {
    if (peer != rank_) listen_to(peer);
  }
  ticker_.emplace(kProbeTickSeconds, [this] { tick(); });
}

// A receive cannot be withdrawn, so each rank ends its peers' with a last message.
void StallProbe::disconnect(const Timeout& timeout) {
  ticker_.reset();
  send_to_all(Signal::kGoodbye);
  is_leaving_ = true;
  const auto is_awaited = [](const Peer& peer) { return peer.receiving.has_value(); };
  for (Watchdog watchdog(timeout); !sending_.empty() || std::ranges::any_of(peers_, is_awaited);) {
    progress();
    watchdog.idle([] { return "the other ranks to leave"; });
  }
}

void StallProbe::listen_to(int peer) {
  peers_[peer].receiving =
      network_->receive(peer, tag_, std::as_writable_bytes(std::span(&peers_[peer].received, 1)));
}

void StallProbe::send(Signal signal, int peer) {
  if (is_leaving_) return;
  auto& [sent, request] = sending_.emplace_back(signal, 0);
  try {
    request = network_->send(peer, tag_, std::as_bytes(std::span(&sent, 1)));
  } catch (const Error&) {  // The peer may well be gone, which is what a ping is to find out.
    sending_.pop_back();
  }
}

void StallProbe::send_to_all(Signal signal) {
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer != rank_) send(signal, peer);
  }
}

void StallProbe::progress() {
  const auto is_over = [&](Network::Request request, Peer* from) {
    try {
      return network_->test(request);
    } catch (const Error&) {  // As in `send`.
      if (from != nullptr) from->received = Signal::kGoodbye;
      return true;
    }
  };
  while (!sending_.empty() && is_over(sending_.front().second, nullptr)) sending_.pop_front();
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    for (Peer& peer = peers_[rank]; peer.receiving && is_over(*peer.receiving, &peer);) {
      peer.receiving.reset();
      if (peer.received == Signal::kGoodbye) break;
      peer.has_answered = true;
      heard_busy_ |= peer.received == Signal::kBusy;
      if (peer.received == Signal::kPing) send(Signal::kPong, rank);
      listen_to(rank);
    }
  }
}

bool StallProbe::poll() {
  constexpr double kPollSeconds = 0.02;  // Each poll asks the network about every rank.
  const std::lock_guard lock(mutex_);
  if (now() - polled_at_ < kPollSeconds) return false;
  progress();
  polled_at_ = now();
  return std::exchange(heard_busy_, false);
}

void StallProbe::enter_busy(double interval) {
  const std::lock_guard lock(mutex_);
  busy_interval_ = interval;
  if (busy_depth_++ == 0) busy_seconds_ = 0;
}

void StallProbe::leave_busy() {
  const std::lock_guard lock(mutex_);
  --busy_depth_;
}

void StallProbe::tick() {
  constexpr double kLongestBusy = 3600;  // A file system can hang too.
  constexpr int kPolls = 20;             // A first message to a peer has to make its connection.
  const std::lock_guard lock(mutex_);
  if (busy_depth_ == 0) return;
  busy_seconds_ += kProbeTickSeconds;
  silent_seconds_ += kProbeTickSeconds;
  if (silent_seconds_ < busy_interval_ || busy_seconds_ > kLongestBusy) return;
  silent_seconds_ = 0;
  send_to_all(Signal::kBusy);
  for (int i = 0; i < kPolls; ++i) {
    progress();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::vector<int> StallProbe::unresponsive_ranks() {
  constexpr double kListenSeconds = 2;
  const std::lock_guard lock(mutex_);
  progress();
  for (Peer& peer : peers_) peer.has_answered = false;
  send_to_all(Signal::kPing);
  for (const double start = now(); !peers_.empty() && now() - start < kListenSeconds; progress())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  std::vector<int> silent;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer != rank_ && !peers_[peer].has_answered) silent.push_back(peer);
  }
  return silent;
}

}  // namespace lockstep
