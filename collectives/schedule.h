#pragma once

#include <vector>

#include "collectives/method.h"
#include "ops/base/types.h"

// A schedule says what one rank does in an allreduce, without doing any of it.
//
// Values lie in *slots*. Two slots are the caller's input and output, which may be the same memory.
// The others are scratch, and hold one range of the vector in encoded form. A schedule is a list of
// *rounds*. A round first runs its *actions*, which encode into a slot or sum slots into the
// output, and then makes its *transfers*. The next round starts when all of those are complete.
//
// All ranks have the same number of rounds, and a send meets its receive in the round of the same
// number, in the order listed. That is what NCCL needs, and it rules out deadlock.
namespace lockstep {

constexpr int kInputSlot = -1;
constexpr int kOutputSlot = -2;
constexpr int kNoSlot = -3;

// Whose values a slot holds, which keys their rotation: a shard's number, or this for a sum.
constexpr int kSumOrigin = -1;

struct Slot {
  Range range;
  Codec codec;
  int origin;
  Index offset;  // Of its first byte in the scratch memory.
};

struct Action {
  enum class Kind { kEncode, kSum };
  Kind kind;
  Range range;
  int plain;               // kEncode: the source. kSum: the addend, or kNoSlot.
  std::vector<int> slots;  // kEncode: the one target. kSum: the terms in order, at most kMaxTerms.
};

struct Transfer {
  int peer;
  int slot;
  Range range;
};

struct Round {
  std::vector<Action> actions;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
};

struct Schedule {
  std::vector<Slot> slots;
  std::vector<Round> rounds;
  Index scratch_bytes = 0;

  Codec codec_of(int slot) const { return slot < 0 ? Codec::kFp32 : slots[slot].codec; }
  Index bytes_sent() const;
};

// Turns before the last leave partial sums in the output, which must then be apart from the input.
Schedule make_schedule(const Method& method, const Topology& topology, int rank, Index length,
                       int turn = 0);

}  // namespace lockstep
