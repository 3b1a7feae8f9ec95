#include "collectives/schedules/builder.h"

namespace lockstep::schedules {
namespace {

// Starting from the next member spreads the first messages over all receivers.
int nth_other(const Builder& builder, int n) { return (builder.me() + n) % builder.size(); }

}  // namespace

void reduce_direct(Builder& builder, const Owners& owners, Contributors contributors) {
  const Range mine = owners(builder.me());
  std::vector<int> terms(contributors.count);
  if (builder.me() < contributors.count) {
    const int origin = contributors.first_shard + builder.me();
    int& own = terms[builder.me()];
    own = builder.encoded(builder.source(), builder.range(), origin);
    for (int n = 1; n < builder.size(); ++n) {
      builder.send(nth_other(builder, n), own, owners(nth_other(builder, n)));
    }
    // Copy our own term: in place, the sum of the first kMaxTerms terms would overwrite it.
    if (builder.is_lossless() && builder.me() >= ops::kMaxTerms) {
      own = builder.new_slot(mine, origin);
      builder.encode(builder.source(), mine, own);
    }
  }
  for (int member = 0; member < contributors.count && !mine.empty(); ++member) {
    if (member == builder.me()) continue;
    terms[member] = builder.new_slot(mine, contributors.first_shard + member);
    builder.receive(member, terms[member], mine);
  }
  builder.next_round();
  builder.sum(mine, contributors.first_shard > 0 ? kOutputSlot : kNoSlot, terms);
}

void distribute_direct(Builder& builder, const Owners& owners) {
  const int result = builder.result_slot();
  builder.encode(kOutputSlot, owners(builder.me()), result);
  for (int n = 1; n < builder.size(); ++n) {
    builder.send(nth_other(builder, n), result, owners(builder.me()));
    builder.receive(nth_other(builder, n), result, owners(nth_other(builder, n)));
  }
  builder.next_round();
  // The owner too takes the decoded sum, not the exact one: replicas must stay equal bit for bit.
  builder.replace(builder.range(), result);
}

}  // namespace lockstep::schedules
