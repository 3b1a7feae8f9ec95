#include "src/job/heartbeat.h"

#include <cstring>
#include <random>

#include "src/job/shared_errors.h"
#include "src/job/stop_conditions.h"

namespace lockstep {

Heartbeat::Heartbeat(const ProcessGroup& group, std::vector<std::string> rank_names, double limit)
    : rank_(group.rank()),
      names_(std::move(rank_names)),
      limit_(limit),
      interval_(std::min(limit / 10, std::max(0.25, group.size() / 1000.0))),
      socket_(std::ssize(group.neighbours()) == group.size()),
      peers_(group.is_leader() ? group.size() : 1) {
  std::random_device entropy;
  token_ = std::uint64_t{entropy()} << 32 | entropy();
  std::vector<DatagramSocket::Address> addresses = socket_.on_networks();
  addresses.push_back(socket_.on_loopback());
  group.broadcast(token_);
  group.broadcast(addresses);
  const bool is_beside_leader = group.neighbours().front() == 0;
  if (!group.is_leader())
    peers_[0].addresses = is_beside_leader ? std::vector{addresses.back()}
                                           : std::vector(addresses.begin(), addresses.end() - 1);
  thread_ = std::thread([this] { run(); });
}

Heartbeat::~Heartbeat() {
  closing_ = true;
  socket_.wake();
  thread_.join();
}

void Heartbeat::run() {
  for (double next_beat = now(); !closing_; socket_.wait(next_beat - now())) {
    const std::lock_guard lock(mutex_);
    for (size_t taken = 0; taken < 16 * names_.size(); ++taken) {
      const std::optional<DatagramSocket::Datagram> datagram = socket_.receive();
      if (!datagram) break;
      take(*datagram);
    }
    if (now() < next_beat) continue;
    beat();
    next_beat = now() + interval_;
  }
}

void Heartbeat::send(const Peer& peer, Kind kind, std::string_view text) const {
  const Header header{token_, rank_, kind};
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
  bytes += text.substr(0, 1200);  // That fits in one packet.
  for (const DatagramSocket::Address& address : peer.addresses) socket_.send(address, bytes);
}

void Heartbeat::take(const DatagramSocket::Datagram& datagram) {
  if (datagram.bounced && rank_ == 0) {
    for (Peer& peer : peers_) {
      peer.rejects |= peer.is_watched && peer.addresses[0].sin_port == datagram.peer.sin_port &&
                      peer.addresses[0].sin_addr.s_addr == datagram.peer.sin_addr.s_addr;
    }
  }
  Header header{};
  if (datagram.bytes.size() < sizeof header) return;
  std::memcpy(&header, datagram.bytes.data(), sizeof header);
  if (header.token != token_ || !Range{0, std::ssize(peers_)}.contains(header.rank)) return;
  Peer& peer = peers_[header.rank];
  if (rank_ == 0) peer.addresses = {datagram.peer};
  peer.missed_beats = 0;
  peer.rejects = false;
  peer.is_watched |= header.kind == Kind::kBeat;
  if (!std::exchange(peer.has_spoken, true)) send(peer, Kind::kBeat);
  if (header.kind == Kind::kEnd) Job::exit_at_once();
  if (header.kind == Kind::kRecorded) {
    is_recorded_ = true;
    recorded_.notify_all();
  } else if (header.kind == Kind::kFailed || header.kind == Kind::kLostRank) {
    record({datagram.bytes.substr(sizeof header), header.kind == Kind::kLostRank});
    send(peer, Kind::kRecorded);
  }
}

void Heartbeat::beat() {
  // Rank 1 speaks for all when the leader is lost, and the launcher then ends the others.
  const double limit = rank_ > 1 ? limit_ + 3 : limit_;
  std::vector<int> lost;
  bool is_over = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    send(peer, peer.has_spoken ? Kind::kBeat : Kind::kHello);
    if (!peer.is_watched) continue;
    const double silence = ++peer.missed_beats * interval_;
    // A firewall that reloads rejects datagrams too. If the process has ended, the launcher
    // terminates the other ranks, and then there is no time to wait for the silence.
    const bool has_ended = peer.rejects && was_terminated();
    is_over |= has_ended || silence > limit;
    if (has_ended || silence > limit / 2) lost.push_back(rank);
  }
  if (is_over && watches_) end_job(lost);
}

void Heartbeat::end_job(const std::vector<int>& lost) {
  const bool is_gone = peers_[lost.front()].rejects && was_terminated();
  const std::string names = list_ranks(lost, [&](int rank) { return names_[rank]; });
  const Failure failure{
      is_gone ? fmt::format("{} ended without a word: killed, or out of memory.", names)
              : fmt::format("no answer from {}: dead, stopped or cut off from {}. It sent no "
                            "heartbeat for {}. If it will come back, raise --heartbeat-timeout.",
                            names, names_[rank_], format_duration(limit_)),
      true, lost};
  if (!is_recorded_) print_error(failure.message);
  record(failure);
  for (const Peer& peer : std::span(peers_).subspan(1)) send(peer, Kind::kEnd);
  Job::exit_at_once();
}

void Heartbeat::record(const Failure& failure) {
  if (!std::exchange(is_recorded_, true) && recorder_) recorder_(failure);
}

void Heartbeat::set_recorder(Recorder recorder) {
  const std::lock_guard lock(mutex_);
  recorder_ = std::move(recorder);
}

bool Heartbeat::claim_failure() {
  const std::lock_guard lock(mutex_);
  return !std::exchange(is_recorded_, true);
}

void Heartbeat::report(const Failure& failure) {
  std::unique_lock lock(mutex_);
  if (rank_ == 0) return record(failure);
  for (int attempt = 0; attempt < 4 && peers_[0].has_spoken && !is_recorded_; ++attempt) {
    send(peers_[0], failure.is_lost_rank ? Kind::kLostRank : Kind::kFailed, failure.message);
    recorded_.wait_for(lock, std::chrono::milliseconds(250), [this] { return is_recorded_; });
  }
}

}  // namespace lockstep
