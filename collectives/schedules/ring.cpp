#include "collectives/schedules/builder.h"

namespace lockstep::schedules {
namespace {

int behind(const Builder& builder, int hops) {
  return (builder.me() + 2 * builder.size() - hops) % builder.size();
}

}  // namespace

// A chunk starts just after its owner and goes once round the ring. Each member adds its values.
void reduce_ring(Builder& builder) {
  const Owners owners = even_owners(builder);
  for (int hop = 1; hop < builder.size(); ++hop) {
    const Range leaving = owners(behind(builder, hop));
    const Range arriving = owners(behind(builder, hop + 1));
    const int partial = hop == 1 ? builder.source() : kOutputSlot;
    builder.send(behind(builder, -1), builder.encoded(partial, leaving, kSumOrigin), leaving);
    const int inbox = builder.new_slot(arriving, kSumOrigin);
    builder.receive(behind(builder, 1), inbox, arriving);
    builder.next_round();
    builder.sum(arriving, builder.source(), {inbox});
  }
}

void distribute_ring(Builder& builder) {
  const Owners owners = even_owners(builder);
  const int result = builder.result_slot();
  builder.encode(kOutputSlot, owners(builder.me()), result);
  for (int hop = 0; hop + 1 < builder.size(); ++hop) {
    builder.send(behind(builder, -1), result, owners(behind(builder, hop)));
    builder.receive(behind(builder, 1), result, owners(behind(builder, hop + 1)));
    builder.next_round();
  }
  builder.replace(builder.range(), result);
}

}  // namespace lockstep::schedules
