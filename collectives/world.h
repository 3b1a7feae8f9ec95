#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "collectives/executor.h"
#include "collectives/pulse.h"
#include "ops/base/error.h"

namespace lockstep {

// The ranks of the job, and small exchanges of host memory among all of them. A program started
// without a launcher is a world of one, and never starts MPI.
class World {
 public:
  World();
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  // One of these ends every run: `leave` on all ranks together, or `abort` on any one.
  void leave();
  [[noreturn]] void abort(ExitStatus status) const;

  int rank() const { return group_.rank; }
  int size() const { return group_.topology.ranks(); }
  bool is_leader() const { return rank() == 0; }
  const Topology& topology() const { return group_.topology; }
  const Group& group() const { return group_; }
  const std::string& host(int rank) const { return hosts_[rank]; }
  // The ranks that share this one's cores and memory.
  const std::vector<int>& neighbours() const { return neighbours_; }

  void set_timeout(double seconds) { group_.timeout.seconds = seconds; }

  // Runs work that does not communicate, such as reading or writing files. For up to an hour, ranks
  // that wait meanwhile do not take this one for stuck, unless the whole process stops.
  void while_busy(const std::function<void()>& work) const;
  // After a wait has timed out: the ranks that do not answer.
  std::vector<int> unresponsive_ranks() const {
    return heartbeat_ ? heartbeat_->unresponsive_ranks() : std::vector<int>();
  }

  // `all` has room for every rank's part. Only one gather may be under way.
  void start_gather(ConstBytes mine, Bytes all) const;
  void finish_gather() const;
  void gather_bytes(ConstBytes mine, Bytes all) const;
  void broadcast_bytes(Bytes bytes, int root = 0) const;
  void barrier() const;
  // From one rank to another. Any other rank returns at once.
  void pass(Bytes bytes, int from, int to) const;
  std::string pass(std::string text, int from, int to) const;
  // MPI moves messages only while it is being called.
  void progress() const;

  template <class T>
  std::vector<T> gather(const T& mine) const {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(size());
    gather_bytes(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }
  std::vector<std::string> gather(const std::string& mine) const;

  template <class T>
  void broadcast(T& value, int root = 0) const {
    static_assert(std::is_trivially_copyable_v<T>);
    broadcast_bytes(std::as_writable_bytes(std::span(&value, 1)), root);
  }
  void broadcast(std::string& text, int root = 0) const;

 private:
  struct Pending;

  void find_nodes();

  bool uses_mpi_ = false;
  Group group_;
  std::vector<std::string> hosts_;
  std::vector<int> neighbours_{0};
  std::unique_ptr<Pending> gather_;
  std::unique_ptr<Heartbeat> heartbeat_;
};

}  // namespace lockstep
