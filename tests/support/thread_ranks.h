#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include "collectives/process_group.h"

namespace lockstep::test {

// A network between threads, and so an example of a caller's own. Nothing is buffered: a send is
// complete only once it has met its receive.
class ThreadNetwork : public Network {
 public:
  struct Post {
    Request request;
    Bytes bytes;
  };
  struct Shared {
    std::mutex mutex;
    std::map<std::tuple<int, int, int>, std::array<std::deque<Post>, 2>> sends_and_receives;
    std::set<Request> complete;
    Request last = 0;
  };

  ThreadNetwork(Shared& shared, int rank) : shared_(shared), rank_(rank) {}

  std::string name() const override { return "threads"; }
  std::string machine() const override { return ""; }
  Request send(int peer, int tag, ConstBytes bytes) override {
    return post({rank_, peer, tag}, 0, {const_cast<std::byte*>(bytes.data()), bytes.size()});
  }
  Request receive(int peer, int tag, Bytes bytes) override {
    return post({peer, rank_, tag}, 1, bytes);
  }
  bool test(Request request) override {
    const std::lock_guard lock(shared_.mutex);
    return shared_.complete.erase(request) > 0;
  }
  Index eager_limit() const override { return 3000; }

 private:
  Request post(std::tuple<int, int, int> route, int side, Bytes bytes) {
    const std::lock_guard lock(shared_.mutex);
    auto& queues = shared_.sends_and_receives[route];
    queues[side].push_back({++shared_.last, bytes});
    if (!queues[1 - side].empty()) {
      const Bytes from = queues[0].front().bytes;
      const Bytes to = queues[1].front().bytes;
      EXPECT_EQ(from.size(), to.size());
      std::ranges::copy(from.first(std::min(from.size(), to.size())), to.begin());
      for (std::deque<Post>& queue : queues) {
        shared_.complete.insert(queue.front().request);
        queue.pop_front();
      }
    }
    return shared_.last;
  }

  Shared& shared_;
  int rank_;
};

// Runs `work` on a thread for each rank. There is one letter for each rank, which names its node.
inline void on_threads(const std::string& nodes, const std::function<void(ProcessGroup)>& work) {
  ThreadNetwork::Shared shared;
  std::deque<std::jthread> threads;
  const int ranks = static_cast<int>(nodes.size());
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        work({std::make_shared<ThreadNetwork>(shared, rank), rank, ranks, {60}, {nodes[rank]}});
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
}

}  // namespace lockstep::test
