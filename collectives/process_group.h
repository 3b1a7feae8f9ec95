#pragma once

#include <type_traits>

#include "collectives/executor.h"
#include "collectives/network.h"

namespace lockstep {

// A group of ranks, and blocking exchanges of host memory among them. All ranks make the same calls
// in the same order. A wait that lasts too long throws TimedOut, which names the rank awaited.
// Copies stand for the same group.
class ProcessGroup {
 public:
  // A group of one, which needs no network.
  explicit ProcessGroup(Timeout timeout = {})
      : self_{Topology::one_node(1), 0, std::move(timeout)} {}
  // Ranks with no network, for a Communicator that has an AllToAll. They can make no other call.
  ProcessGroup(int rank, int size) : self_{Topology::one_node(size), rank} {}
  // Ranks of one machine count as different nodes if they differ in `node_label`.
  ProcessGroup(std::shared_ptr<Network> network, int rank, int size, Timeout timeout,
               std::string node_label = "");

  int rank() const { return self_.rank; }
  int size() const { return self_.topology.ranks(); }
  bool is_leader() const { return rank() == 0; }
  const RankInfo& self() const { return self_; }
  const Topology& topology() const { return self_.topology; }
  const Timeout& timeout() const { return self_.timeout; }
  void set_timeout(double seconds) { self_.timeout.seconds = seconds; }
  // The ranks that share this one's cores and memory, itself included.
  const std::vector<int>& neighbours() const { return neighbours_; }
  Network* network() const { return network_.get(); }
  // Each rank's number in the network.
  const std::vector<int>& members() const { return members_; }

  // The group of the ranks that give the same color, in their present order.
  ProcessGroup split(int color) const;
  // A transport whose messages match those of no other.
  std::unique_ptr<Transport> make_transport() const;
  // Returns the first of a few tags of the network that nothing else uses.
  int reserve_tags() const;

  // `all` has room for every rank's part. Only one all-gather may be under way.
  void start_all_gather(ConstBytes mine, Bytes all) const;
  void finish_all_gather() const;
  void all_gather_bytes(ConstBytes mine, Bytes all) const;
  void broadcast_bytes(Bytes bytes, int root = 0) const;
  void barrier() const { all_gather(char{}); }
  // Copies from one rank to another. On any other rank it returns at once.
  void send(Bytes bytes, int from, int to) const;
  std::string send(std::string text, int from, int to) const;

  // Gives every rank the values of all ranks.
  template <class T>
  std::vector<T> all_gather(const T& mine) const {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(size());
    all_gather_bytes(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }
  std::vector<std::string> all_gather(const std::string& mine) const;

  template <class T>
  void broadcast(T& value, int root = 0) const {
    static_assert(std::is_trivially_copyable_v<T>);
    broadcast_bytes(std::as_writable_bytes(std::span(&value, 1)), root);
  }
  template <class T>
  void broadcast(std::vector<T>& values, int root = 0) const {
    static_assert(std::is_trivially_copyable_v<T>);
    size_t length = values.size();
    broadcast(length, root);
    values.resize(length);
    broadcast_bytes(std::as_writable_bytes(std::span(values)), root);
  }
  void broadcast(std::string& text, int root = 0) const;

 private:
  class Channel;

  void join(std::vector<int> members, int rank, int first_tag);

  std::shared_ptr<Network> network_;
  std::shared_ptr<int> free_tag_;  // Shared by all groups that were split from the same one.
  std::shared_ptr<Channel> channel_;
  std::string node_label_;
  std::vector<int> members_{0};
  std::vector<int> neighbours_{0};
  RankInfo self_;
};

}  // namespace lockstep
