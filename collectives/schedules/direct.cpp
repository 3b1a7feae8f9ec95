#include "collectives/schedules/stage.h"

namespace lockstep::schedules {
namespace {

// Starting from the next member spreads the first messages over all receivers.
int nth_other(const Stage& stage, int n) { return (stage.me() + n) % stage.size(); }

}  // namespace

void reduce_direct(Stage& stage, const Owners& owners, Contributors contributors) {
  const Range mine = owners(stage.me());
  std::vector<int> terms(contributors.count);
  if (stage.me() < contributors.count) {
    const int origin = contributors.first_shard + stage.me();
    int& own = terms[stage.me()];
    own = stage.encoded(stage.source(), stage.range(), origin);
    for (int n = 1; n < stage.size(); ++n) {
      stage.send(nth_other(stage, n), own, owners(nth_other(stage, n)));
    }
    // In place, the sum of the first terms would overwrite this one before its turn.
    if (stage.exact() && stage.me() >= ops::kMaxTerms) {
      own = stage.new_slot(mine, origin);
      stage.encode(stage.source(), mine, own);
    }
  }
  for (int member = 0; member < contributors.count && !mine.empty(); ++member) {
    if (member == stage.me()) continue;
    terms[member] = stage.new_slot(mine, contributors.first_shard + member);
    stage.receive(member, terms[member], mine);
  }
  stage.next_round();
  stage.sum(mine, contributors.first_shard > 0 ? kOutputSlot : kNoSlot, terms);
}

void distribute_direct(Stage& stage, const Owners& owners) {
  const int result = stage.result_slot();
  stage.encode(kOutputSlot, owners(stage.me()), result);
  for (int n = 1; n < stage.size(); ++n) {
    stage.send(nth_other(stage, n), result, owners(stage.me()));
    stage.receive(nth_other(stage, n), result, owners(nth_other(stage, n)));
  }
  stage.next_round();
  // The owner too takes the decoded sum, not the exact one: replicas must stay equal bit for bit.
  stage.replace(stage.range(), result);
}

}  // namespace lockstep::schedules
