#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "collectives/process_group.h"
#include "src/job/datagrams.h"
#include "src/job/failure.h"

namespace lockstep {

// Tells a dead or cut-off rank from a slow one, and then ends the job. A thread on each rank trades
// heartbeats with one on the leader. They go by UDP, because in MPI they would queue behind
// gradients, and could not leave while a call blocks. Ranks that have never heard each other, as
// behind a firewall, do not watch each other.
class Heartbeat {
 public:
  using Recorder = std::function<void(const Failure&)>;

  // All ranks construct it together. A rank is lost after `limit` seconds of silence.
  Heartbeat(const ProcessGroup& group, std::vector<std::string> rank_names, double limit);
  ~Heartbeat();
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;

  // On the leader, this is called with the job's first failure, perhaps on the heartbeat's thread.
  void set_recorder(Recorder recorder);
  // Tells the leader why this rank is about to end the job, and gives it a moment to record that.
  void report(const Failure& failure);
  // False if a failure has been recorded already. Otherwise the caller is to record its own.
  bool claim_failure();
  void stop_watching() { watches_ = false; }  // Before ranks leave in order. It goes on beating.

 private:
  enum class Kind : int { kHello, kBeat, kFailed, kLostRank, kRecorded, kEnd };

  struct Header {
    std::uint64_t token;  // Tells this job's datagrams from any others.
    int rank;
    Kind kind;
  };

  struct Peer {
    std::vector<DatagramSocket::Address> addresses;
    bool has_spoken = false;
    bool is_watched = false;  // It has said that it hears this rank too.
    bool rejects = false;     // Its process has ended, or a firewall is in the way.
    int missed_beats = 0;     // Not seconds, so that a job that was suspended whole goes on.
  };

  void run();
  void take(const DatagramSocket::Datagram& datagram);
  void beat();
  void send(const Peer& peer, Kind kind, std::string_view text = "") const;
  void record(const Failure& failure);
  [[noreturn]] void end_job(const std::vector<int>& lost);

  int rank_;
  std::vector<std::string> names_;
  double limit_;
  double interval_;
  DatagramSocket socket_;
  std::uint64_t token_ = 0;
  std::atomic<bool> watches_ = true;
  std::atomic<bool> closing_ = false;
  std::mutex mutex_;         // For all below.
  std::vector<Peer> peers_;  // The leader has all ranks here, and the others only the leader.
  Recorder recorder_;
  bool is_recorded_ = false;
  std::condition_variable recorded_;
  std::thread thread_;
};

}  // namespace lockstep
