#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "collectives/allreduce.h"
#include "collectives/schedule.h"
#include "collectives/transport.h"
#include "ops/base/watchdog.h"
#include "ops/buffer.h"

namespace lockstep {

// A vector is cut into segments, and several are under way at once, each on its own lane with its
// own scratch memory. That pipelines every algorithm and bounds the memory.
struct Pipeline {
  Index segment = Index{1} << 18;  // In values, and a multiple of kBlock. It grows with the ranks.
  int lanes = 8;
  // `start` goes as far as it can. Otherwise it only queues, and `share_scratch` must come next.
  bool is_eager = true;

  Index segment_for(const Method& method, int ranks) const;
};

// What one rank must know about its group.
struct RankInfo {
  Topology topology;
  int rank = 0;
  Timeout timeout;
};

// Runs schedules with a codec over a transport. It allocates only when it meets a new shape.
class Executor : public Allreduce {
 public:
  Executor(RankInfo self, Device& device, Stream& stream, std::unique_ptr<Transport> transport,
           Pipeline pipeline = {});

  void start(const Reduction& reduction) override;
  bool progress() override;
  bool is_idle() const override { return segments_done_ == segments_started_; }
  void finish() override;
  bool has_done(Index reductions) const override;
  void finish_first(Index reductions) override;
  Index bytes_to_send(const Method& method, Index length) override;
  Index bytes_sent() const override { return bytes_sent_; }

 protected:
  // Gives the queued segments, of which each lane has at most one, their parts of a single buffer.
  void share_scratch();

 private:
  struct Segment {
    Reduction reduction;
    const Schedule* schedule;
  };

  struct Lane {
    std::vector<Segment> queue;
    size_t current = 0;
    size_t next_round = 0;
    bool exchanging = false;
    Bytes scratch;
    Buffer<std::byte> own_scratch;

    bool idle() const { return current == queue.size(); }
  };

  const Schedule& schedule_for(const Method& method, Index length, int turn);
  bool advance(int number);
  void run(const Lane& lane, const Action& action);
  void exchange(int number, const Round& round);
  static Bytes bytes_of(const Lane& lane, int slot, Range range);
  void wait_until(const std::function<bool()>& is_done);
  std::string awaited() const;

  RankInfo self_;
  Device& device_;
  Stream& stream_;
  Pipeline pipeline_;
  std::map<std::tuple<Method, Index, int>, Schedule> schedules_;
  std::vector<Lane> lanes_;
  Buffer<std::byte> shared_scratch_;
  std::unique_ptr<Transport> transport_;
  size_t segments_started_ = 0;
  size_t segments_done_ = 0;
  Index finished_ = 0;        // The reductions before those in `ends_`.
  std::vector<size_t> ends_;  // The number of segments up to the end of each.
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  Index bytes_sent_ = 0;
};

}  // namespace lockstep
