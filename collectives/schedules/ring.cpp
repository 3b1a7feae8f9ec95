#include "collectives/schedules/stage.h"

namespace lockstep::schedules {
namespace {

int behind(const Stage& stage, int places) {
  return (stage.me() + 2 * stage.size() - places) % stage.size();
}

}  // namespace

// A chunk starts just after its owner and goes once round the ring, growing on the way.
void reduce_ring(Stage& stage) {
  const Owners owners = even_owners(stage);
  for (int hop = 1; hop < stage.size(); ++hop) {
    const Range leaving = owners(behind(stage, hop));
    const Range arriving = owners(behind(stage, hop + 1));
    const int partial = hop == 1 ? stage.source() : kOutputSlot;
    stage.send(behind(stage, -1), stage.encoded(partial, leaving, kSumOrigin), leaving);
    const int inbox = stage.new_slot(arriving, kSumOrigin);
    stage.receive(behind(stage, 1), inbox, arriving);
    stage.next_round();
    stage.sum(arriving, stage.source(), {inbox});
  }
}

void distribute_ring(Stage& stage) {
  const Owners owners = even_owners(stage);
  const int result = stage.result_slot();
  stage.encode(kOutputSlot, owners(stage.me()), result);
  for (int hop = 0; hop + 1 < stage.size(); ++hop) {
    stage.send(behind(stage, -1), result, owners(behind(stage, hop)));
    stage.receive(behind(stage, 1), result, owners(behind(stage, hop + 1)));
    stage.next_round();
  }
  stage.replace(stage.range(), result);
}

}  // namespace lockstep::schedules
