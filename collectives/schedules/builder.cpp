#include "collectives/schedules/builder.h"

#include <utility>

namespace lockstep::schedules {

Builder::Builder(Schedule& schedule, std::vector<int> members, int me, Range range, Codec codec,
                 int source, int first_round)
    : schedule_(schedule),
      members_(std::move(members)),
      me_(me),
      range_(range),
      codec_(codec),
      source_(source) {
  next_round(first_round);
}

Builder Builder::narrowed(Range range) const {
  return {schedule_, members_, me_, range, codec_, source_, round_};
}

void Builder::next_round(int count) {
  round_ += count;
  if (round_ >= std::ssize(schedule_.rounds)) schedule_.rounds.resize(round_ + 1);
}

int Builder::new_slot(Range range, int origin) {
  constexpr Index kAlignment = 64;
  schedule_.slots.push_back({range, codec_, origin, schedule_.scratch_bytes});
  schedule_.scratch_bytes += round_up(encoded_bytes(codec_, range.size()), kAlignment);
  return static_cast<int>(schedule_.slots.size()) - 1;
}

int Builder::encoded(int plain, Range range, int origin) {
  const int slot = is_lossless() ? plain : new_slot(range, origin);
  encode(plain, range, slot);
  return slot;
}

int Builder::result_slot() { return is_lossless() ? kOutputSlot : new_slot(range_, kSumOrigin); }

void Builder::encode(int plain, Range range, int slot) {
  if (range.empty() || plain == slot) return;
  current().actions.push_back({Action::Kind::kEncode, range, plain, {slot}});
}

void Builder::sum(Range range, int addend, const std::vector<int>& terms) {
  if (range.empty()) return;
  for (auto first = terms.begin(); first != terms.end();) {
    const auto last = first + std::min<Index>(ops::kMaxTerms, terms.end() - first);
    current().actions.push_back({Action::Kind::kSum, range, addend, {first, last}});
    addend = kOutputSlot;
    first = last;
  }
}

void Builder::replace(Range range, int slot) {
  if (slot != kOutputSlot) sum(range, kNoSlot, {slot});
}

void Builder::send(int member, int slot, Range range) {
  if (!range.empty()) current().sends.push_back({members_[member], slot, range});
}

void Builder::receive(int member, int slot, Range range) {
  if (!range.empty()) current().receives.push_back({members_[member], slot, range});
}

Owners even_owners(const Builder& builder) {
  return [whole = builder.range(), size = builder.size(), unit = builder.unit()](int member) {
    return piece_of(whole, member, size, unit);
  };
}

}  // namespace lockstep::schedules
