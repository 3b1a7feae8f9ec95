#include "collectives/executor.h"

#include <fmt/ranges.h>

#include <set>

#include "ops/base/error.h"
#include "ops/base/trace.h"
#include "ops/base/watchdog.h"

namespace lockstep {

// Algorithms that give each rank a chunk need longer segments on more ranks, or messages shrink.
Index Pipeline::segment_for(const Method& method, int ranks) const {
  constexpr int kMostGrowth = 16;
  if (method.chunking.segment > 0) return method.chunking.segment;
  const bool chunked = method.algorithm != Algorithm::kTree || sums_in_shard_order(method, ranks);
  return segment * (chunked ? std::clamp(ranks / 4, 1, kMostGrowth) : 1);
}

Executor::Executor(RankInfo self, Device& device, Stream& stream,
                   std::unique_ptr<Transport> transport, Pipeline pipeline)
    : self_(std::move(self)),
      device_(device),
      stream_(stream),
      pipeline_(pipeline),
      lanes_(pipeline.lanes),
      transport_(std::move(transport)) {}

const Schedule& Executor::schedule_for(const Method& method, Index length, int turn) {
  const auto [entry, is_new] = schedules_.try_emplace({method, length, turn});
  if (is_new) entry->second = make_schedule(method, self_.topology, self_.rank, length, turn);
  return entry->second;
}

void Executor::start(const Reduction& reduction) {
  const Index segment = pipeline_.segment_for(reduction.method, self_.topology.ranks());
  for_each_piece(std::ssize(reduction.output), segment, [&](Range range) {
    const Reduction part = reduction.part(range);
    lanes_[segments_started_++ % lanes_.size()].queue.push_back(
        {part, &schedule_for(part.method, range.size(), part.turn)});
  });
  ends_.push_back(segments_started_);
  while (pipeline_.is_eager && progress()) {
  }
}

void Executor::share_scratch() {
  const auto bytes_for = [](const Lane& lane) {
    return lane.idle() ? 0 : round_up(lane.queue.front().schedule->scratch_bytes, 256);
  };
  Index total = 0;
  for (const Lane& lane : lanes_) total += bytes_for(lane);
  Bytes left = shared_scratch_.at_least(total, device_, stream_);
  for (Lane& lane : lanes_) {
    lane.scratch = left.first(bytes_for(lane));
    left = left.subspan(lane.scratch.size());
  }
}

// One round on each lane in turn. Over a transport that never makes us wait, all ranks therefore
// post their exchanges in the same order.
bool Executor::progress() {
  bool moved = false;
  const size_t used = std::min(segments_started_, lanes_.size());
  for (size_t lane = 0; lane < used; ++lane) moved |= advance(static_cast<int>(lane));
  return moved;
}

bool Executor::advance(int number) {
  Lane& lane = lanes_[number];
  if (lane.idle() || (lane.exchanging && !transport_->complete(number))) return false;
  const Schedule& schedule = *lane.queue[lane.current].schedule;
  if (pipeline_.is_eager)
    lane.scratch = lane.own_scratch.at_least(schedule.scratch_bytes, device_, stream_);
  const Round& round = schedule.rounds[lane.next_round];
  for (const Action& action : round.actions) run(lane, action);
  lane.exchanging = !round.sends.empty() || !round.receives.empty();
  if (lane.exchanging) exchange(number, round);
  if (++lane.next_round == schedule.rounds.size()) {  // The last round has only actions.
    lane.next_round = 0;
    ++lane.current;
    ++segments_done_;
  }
  return true;
}

Bytes Executor::bytes_of(const Lane& lane, int slot, Range range) {
  const auto& [reduction, schedule] = lane.queue[lane.current];
  if (slot < 0) {
    return std::as_writable_bytes(
        slice(slot == kInputSlot ? reduction.input : reduction.output, range));
  }
  const Slot& held = schedule->slots[slot];
  return lane.scratch.subspan(
      held.offset + encoded_bytes(held.codec, range.begin - held.range.begin),
      encoded_bytes(held.codec, range.size()));
}

void Executor::run(const Lane& lane, const Action& action) {
  const Reduction& reduction = lane.queue[lane.current].reduction;
  const Schedule& schedule = *lane.queue[lane.current].schedule;
  const auto key_of = [&](int slot) {
    return slot < 0 ? Key() : reduction.key.with(schedule.slots[slot].origin);
  };
  const Floats output = slice(reduction.output, action.range);
  const Floats plain = action.plain == kInputSlot    ? slice(reduction.input, action.range)
                       : action.plain == kOutputSlot ? output
                                                     : Floats();
  const int first = action.slots.front();
  const Codec codec = schedule.codec_of(first);
  const Index first_block = reduction.first_block + action.range.begin / kBlock;
  const bool encodes = action.kind == Action::Kind::kEncode;
  const TraceSpan span(stream_, Activity::kCodec, encodes ? "encode" : "decode and add");
  if (encodes) {
    stream_.run(
        ops::Encode{codec, plain, bytes_of(lane, first, action.range), key_of(first), first_block});
    return;
  }
  ops::DecodeSum sum{.codec = codec, .addend = plain, .sum = output, .first_block = first_block};
  for (const int slot : action.slots) {
    sum.terms[sum.term_count++] = {bytes_of(lane, slot, action.range).data(), key_of(slot)};
  }
  const bool onto_itself =
      plain.empty() && sum.term_count == 1 && sum.terms[0].wire == std::as_bytes(output).data();
  if (!onto_itself) stream_.run(sum);
}

void Executor::exchange(int number, const Round& round) {
  const auto resolve = [&](const std::vector<Transfer>& transfers, std::vector<Message>& messages) {
    messages.clear();
    for (const Transfer& transfer : transfers) {
      messages.push_back({transfer.peer, bytes_of(lanes_[number], transfer.slot, transfer.range)});
    }
  };
  resolve(round.sends, sends_);
  resolve(round.receives, receives_);
  for (const Message& send : sends_) bytes_sent_ += std::ssize(send.bytes);
  transport_->post(number, sends_, receives_);
}

bool Executor::has_done(Index reductions) const {
  if (reductions <= finished_) return true;
  const size_t segments = ends_[reductions - finished_ - 1];
  for (size_t lane = 0; lane < std::min(segments, lanes_.size()); ++lane) {
    if (lane + lanes_[lane].current * lanes_.size() < segments) return false;
  }
  return true;
}

void Executor::wait_until(const std::function<bool()>& is_done) {
  const TraceSpan span(stream_, Activity::kWaiting, "message wait");
  for (Watchdog watchdog(self_.timeout); !is_done();) {
    if (progress()) {
      watchdog.moved();
    } else {
      watchdog.idle([this] { return awaited(); });
    }
  }
}

void Executor::finish_first(Index reductions) {
  if (reductions == finished_ + std::ssize(ends_)) return finish();
  wait_until([&] { return has_done(reductions); });
}

void Executor::finish() {
  if (segments_started_ > 0) wait_until([this] { return segments_done_ == segments_started_; });
  finished_ += std::ssize(std::exchange(ends_, {}));
  // Starting again from the first lane lets every step find its scratch memory large enough.
  segments_started_ = segments_done_ = 0;
  for (Lane& lane : lanes_) {
    lane.queue.clear();
    lane.current = 0;
  }
}

std::string Executor::awaited() const {
  std::set<int> peers;
  for (const Lane& lane : lanes_) {
    if (lane.idle() || !lane.exchanging) continue;
    const Round& round = lane.queue[lane.current].schedule->rounds[lane.next_round - 1];
    for (const Transfer& transfer : round.receives.empty() ? round.sends : round.receives) {
      peers.insert(transfer.peer);
    }
  }
  return fmt::format("an allreduce with rank {}",
                     printable(fmt::to_string(fmt::join(peers, ", "))));
}

Index Executor::bytes_to_send(const Method& method, Index length) {
  const int ranks = self_.topology.ranks();
  const Index segment = pipeline_.segment_for(method, ranks);
  Index bytes = 0;
  for (int turn = 0; turn < method.turns(ranks); ++turn) {
    bytes += length / segment * schedule_for(method, segment, turn).bytes_sent() +
             schedule_for(method, length % segment, turn).bytes_sent();
  }
  return bytes;
}

}  // namespace lockstep
