#include <bit>

#include "collectives/schedules/builder.h"

namespace lockstep::schedules {
namespace {

// The first `core_` members, a power of two, exchange in pairs. Each further member first sends its
// values to one of those, and receives the result at the end.
class Butterfly {
 public:
  explicit Butterfly(Builder& builder)
      : stage_(builder),
        core_(static_cast<int>(std::bit_floor<unsigned>(builder.size()))),
        partial_(builder.source()),
        halves_(!builder.is_lossless() || builder.range().size() > kLongestSwappedWhole) {}

  void run() {
    const int me = stage_.me();
    const Range all = stage_.range();
    const Range if_extra = me >= core_ ? all : Range{};
    const Range if_host = me + core_ < stage_.size() ? all : Range{};
    if (core_ < stage_.size()) add_from(me ^ core_, if_extra, if_host);
    for (int distance = core_ / 2; distance > 0; distance /= 2) {
      add_from(me ^ distance, share(me ^ distance, distance), share(me, distance));
    }
    const int result = stage_.result_slot();
    stage_.encode(partial_, share(me, 1), result);
    for (int distance = 1; halves_ && distance < core_; distance *= 2) {
      swap(me ^ distance, result, share(me, distance), share(me ^ distance, distance));
    }
    if (core_ < stage_.size()) swap(me ^ core_, result, if_host, if_extra);
    stage_.replace(all, result);
  }

 private:
  // The range that a member still reduces after the exchange with its partner at `distance`.
  Range share(int member, int distance) const {
    if (member >= core_) return {};
    if (!halves_) return stage_.range();
    const int first = member / distance * distance;
    return {piece_of(stage_.range(), first, core_, kBlock).begin,
            piece_of(stage_.range(), first + distance - 1, core_, kBlock).end};
  }

  void add_from(int partner, Range given, Range kept) {
    const int inbox = stage_.new_slot(kept, kSumOrigin);
    stage_.send(partner, stage_.encoded(partial_, given, kSumOrigin), given);
    stage_.receive(partner, inbox, kept);
    stage_.next_round();
    stage_.sum(kept, partial_, {inbox});
    if (!kept.empty()) partial_ = kOutputSlot;
  }

  void swap(int partner, int slot, Range given, Range taken) {
    stage_.send(partner, slot, given);
    stage_.receive(partner, slot, taken);
    stage_.next_round();
  }

  Builder& stage_;
  int core_;
  int partial_;
  bool halves_;
};

}  // namespace

void allreduce_butterfly(Builder& builder) { Butterfly(builder).run(); }

}  // namespace lockstep::schedules
