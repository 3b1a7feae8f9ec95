#include "collectives/shared_allreduce.h"

#include <atomic>

#include "ops/base/error.h"
#include "ops/base/trace.h"
#include "ops/base/watchdog.h"

namespace lockstep {
namespace {

// A vector goes in segments through a few slots, which stay in the cache. A segment is offered by
// all ranks, then summed chunk by chunk by the owners, then collected by all.
enum Phase { kOffered, kSummed, kCollected, kPhases };

constexpr int kSlots = 4;
constexpr Index kSlotBytes = Index{1} << 18;
constexpr Index kLongestSegment = Index{1} << 18;

// One rank's part of the window. Only that rank writes to it.
struct Board {
  struct alignas(128) Counter {
    std::atomic<Index> segments;
  };
  Counter done[kPhases];
  std::byte offers[kSlots][kSlotBytes];
  std::byte sums[kSlots][kSlotBytes];
};

// What goes through one slot. In a gather, that is a slot's worth of each rank's chunk.
struct Piece : Reduction {
  Index offset = 0;  // Into each chunk.

  bool scatters() const { return method.collective == Collective::kReduceScatter; }
  bool copies() const { return !scatters() && method.collective != Collective::kAllreduce; }
};

constexpr Index kSlotValues = kSlotBytes / sizeof(float);

class SharedAllreduce : public Allreduce {
 public:
  SharedAllreduce(const RankInfo& self, Stream& stream, MakeWindow make_window,
                  std::vector<Bytes> boards, std::unique_ptr<Allreduce> fallback)
      : me_(self.rank),
        ranks_(self.topology.ranks()),
        timeout_(self.timeout),
        stream_(stream),
        make_window_(std::move(make_window)),
        boards_(std::move(boards)),
        fallback_(std::move(fallback)) {}

  Floats register_buffer(Index values) override {
    registered_ = make_window_(values * sizeof(float));
    return registered_.empty() ? Floats()
                               : Floats(reinterpret_cast<float*>(registered_[me_].data()), values);
  }

  void start(const Reduction& reduction) override {
    const Method& method = reduction.method;
    const Index length = std::ssize(reduction.output);
    const Index longest = longest_shared_segment(method.codec);
    const bool copies = Piece{reduction}.copies();
    if (method.algorithm != Algorithm::kDirect || method.shards(ranks_) != ranks_ ||
        (!copies && method.chunking.segment > longest)) {
      ends_.push_back({end(), ++passed_on_});
      return fallback_->start(reduction);
    }
    for_each_piece(
        length, method.chunking.segment > 0 ? method.chunking.segment : longest,
        [&](Range segment) {
          Piece piece{reduction.part(segment)};
          do {
            queue_.push_back(piece);
            piece.offset += kSlotValues;
          } while (copies &&
                   !copied_by(piece, method.root).empty());  // No chunk is longer than the first.
        });
    ends_.push_back({end(), passed_on_});
    bytes_sent_ += bytes_to_send(method, length);
    while (progress()) {
    }
  }

  bool progress() override {
    bool moved = fallback_->progress();
    const auto advance = [&](Phase phase, bool may,
                             void (SharedAllreduce::*work)(const Piece&, int)) {
      if (!may) return;
      (this->*work)(queue_[next_[phase] - first_], static_cast<int>(next_[phase] % kSlots));
      board(me_).done[phase].segments.store(++next_[phase], std::memory_order_release);
      moved = true;
    };
    advance(kOffered,
            next_[kOffered] < end() && laggard(kCollected, next_[kOffered] + 1 - kSlots) < 0,
            &SharedAllreduce::offer);
    advance(kSummed, next_[kSummed] < next_[kOffered] && laggard(kOffered, next_[kSummed] + 1) < 0,
            &SharedAllreduce::sum);
    advance(
        kCollected,
        next_[kCollected] < next_[kSummed] && (!shares_sums(queue_[next_[kCollected] - first_]) ||
                                               laggard(kSummed, next_[kCollected] + 1) < 0),
        &SharedAllreduce::collect);
    return moved;
  }

  bool is_idle() const override { return is_drained(end()) && fallback_->is_idle(); }

  bool has_done(Index reductions) const override {
    if (reductions <= finished_) return true;
    const End& last = ends_[reductions - finished_ - 1];
    return is_drained(last.pieces) && fallback_->has_done(last.passed_on);
  }

  void finish() override {
    drain(end());
    first_ = end();
    queue_.clear();
    finished_ += std::ssize(std::exchange(ends_, {}));
    fallback_->finish();
  }

  void finish_first(Index reductions) override {
    if (reductions == finished_ + std::ssize(ends_)) return finish();
    if (reductions <= finished_) return;
    const End last = ends_[reductions - finished_ - 1];
    drain(last.pieces);
    fallback_->finish_first(last.passed_on);
  }

  // What the others read from this rank, which is what it would have sent.
  Index bytes_to_send(const Method& method, Index length) override {
    return fallback_->bytes_to_send(method, length);
  }
  Index bytes_sent() const override { return bytes_sent_ + fallback_->bytes_sent(); }

 private:
  // How far the two queues reach with a reduction.
  struct End {
    Index pieces;
    Index passed_on;
  };

  Board& board(int rank) const { return *reinterpret_cast<Board*>(boards_[rank].data()); }
  Index end() const { return first_ + std::ssize(queue_); }
  Range chunk(const Piece& segment, int rank) const {
    const Range whole{0, std::ssize(segment.output)};
    if (segment.method.collective == Collective::kBroadcast)
      return rank == segment.method.root ? whole : Range();
    return segment.method.chunking.chunk(whole, rank, ranks_);
  }
  Range copied_by(const Piece& piece, int rank) const {
    const Range own = chunk(piece, rank);
    const Index begin = std::min(own.end, own.begin + piece.offset);
    return {begin, std::min(own.end, begin + kSlotValues)};
  }

  // Other ranks may still be reading the registered buffer, which the caller is about to overwrite.
  bool is_drained(Index pieces) const {
    return next_[kCollected] >= pieces && (registered_.empty() || laggard(kCollected, pieces) < 0);
  }

  void drain(Index pieces) {
    const TraceSpan span(stream_, Activity::kWaiting, "message wait");
    for (Watchdog watchdog(timeout_); !is_drained(pieces);) {
      if (progress()) {
        watchdog.moved();
      } else {
        watchdog.idle([this] { return awaited(); });
      }
    }
  }

  // A rank that has not yet brought so many segments through the phase, or -1.
  int laggard(Phase phase, Index segments) const {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (board(rank).done[phase].segments.load(std::memory_order_acquire) < segments) return rank;
    }
    return -1;
  }

  std::string awaited() const {
    int rank = -1;
    for (int phase = 0; phase < kPhases && rank < 0; ++phase)
      rank = laggard(static_cast<Phase>(phase), next_[phase]);
    return fmt::format("an allreduce with rank {}", rank);
  }

  // Whether each rank takes the whole sum itself. For fp32 that changes no bit, and saves a wait.
  bool all_sum(const Piece& segment) const {
    constexpr Index kShort = 8 * kBlock;
    if (segment.method.codec != Codec::kFp32) return takes_one_hop(segment.method, ranks_);
    return std::ssize(segment.output) * ranks_ <= kShort;
  }

  bool shares_sums(const Piece& segment) const {
    return segment.method.collective == Collective::kAllreduce && !all_sum(segment);
  }

  // A reduce-scatter gives the bits of an allreduce, which encodes the sum to share it.
  bool rounds_own_sum(const Piece& segment) const {
    return segment.scatters() && segment.method.codec != Codec::kFp32 && !all_sum(segment);
  }

  // Whether the values need no copy, because every rank has them at the same offset in registered
  // memory.
  bool is_in_view(const Piece& segment) const {
    const auto* first = reinterpret_cast<std::byte*>(segment.output.data());
    return segment.method.codec == Codec::kFp32 && !registered_.empty() && !all_sum(segment) &&
           segment.input.data() == segment.output.data() && first >= registered_[me_].data() &&
           first < registered_[me_].data() + registered_[me_].size();
  }

  std::byte* wire(const Piece& segment, int rank, std::byte* slot, Range range) const {
    if (is_in_view(segment))
      slot = registered_[rank].data() +
             (reinterpret_cast<std::byte*>(segment.output.data()) - registered_[me_].data());
    return slot + encoded_bytes(segment.method.codec, range.begin);
  }

  void publish(const Piece& segment, Floats values, Range range, int origin, std::byte* slot) {
    if (range.empty() || is_in_view(segment)) return;
    const Codec codec = segment.method.codec;
    const TraceSpan span(stream_, Activity::kCodec, "encode");
    stream_.run(
        ops::Encode{codec, slice(values, range),
                    Bytes(wire(segment, me_, slot, range), encoded_bytes(codec, range.size())),
                    segment.key.with(origin), segment.first_block + range.begin / kBlock});
  }

  static ops::DecodeSum sum_into(const Piece& segment, Range range) {
    return {.codec = segment.method.codec,
            .sum = slice(segment.output, range),
            .first_block = segment.first_block + range.begin / kBlock};
  }

  // In place, a sum of more terms than one op takes would overwrite this rank's before its turn.
  bool reads_own_input(const Piece& segment) const {
    return segment.method.codec == Codec::kFp32 && me_ < ops::kMaxTerms;
  }

  void offer(const Piece& segment, int slot) {
    if (segment.copies()) {
      const ConstFloats own = slice(segment.input, copied_by(segment, me_));
      return stream_.copy(std::as_bytes(own), Bytes(board(me_).offers[slot]));
    }
    const Index length = std::ssize(segment.input);
    const Range kept =
        reads_own_input(segment) && !all_sum(segment) ? chunk(segment, me_) : Range{};
    publish(segment, segment.input, {0, kept.begin}, me_, board(me_).offers[slot]);
    publish(segment, segment.input, {kept.end, length}, me_, board(me_).offers[slot]);
  }

  void sum(const Piece& segment, int slot) {
    for (int rank = 0; segment.copies() && rank < ranks_; ++rank) {
      const Bytes theirs = std::as_writable_bytes(slice(segment.output, copied_by(segment, rank)));
      if (rank != me_) stream_.copy(Bytes(board(rank).offers[slot], theirs.size()), theirs);
    }
    if (segment.copies()) return;
    const Range mine = all_sum(segment) && !segment.scatters()
                           ? Range{0, std::ssize(segment.output)}
                           : chunk(segment, me_);
    if (mine.empty()) return;
    const TraceSpan span(stream_, Activity::kCodec, "decode and add");
    const std::byte* own = std::as_bytes(slice(segment.input, mine)).data();
    if (!reads_own_input(segment)) {
      std::byte* copy = board(me_).offers[slot] + encoded_bytes(segment.method.codec, mine.begin);
      if (is_in_view(segment))
        stream_.run(ops::Copy{{own, 4 * static_cast<size_t>(mine.size())},
                              {copy, 4 * static_cast<size_t>(mine.size())}});
      own = copy;
    }
    ops::DecodeSum op = sum_into(segment, mine);
    for (int rank = 0; rank < ranks_; ++rank) {
      op.terms[op.term_count++] = {
          rank == me_ ? own : wire(segment, rank, board(rank).offers[slot], mine),
          segment.key.with(rank)};
      if (op.term_count < ops::kMaxTerms && rank + 1 < ranks_) continue;
      stream_.run(op);
      op.addend = op.sum;
      op.term_count = 0;
    }
    if (shares_sums(segment) || rounds_own_sum(segment))
      publish(segment, segment.output, mine, kSumOrigin, board(me_).sums[slot]);
  }

  void collect(const Piece& segment, int slot) {
    if (!shares_sums(segment) && !rounds_own_sum(segment)) return;
    const TraceSpan span(stream_, Activity::kCodec, "decode and add");
    for (int rank = 0; rank < ranks_; ++rank) {
      const Range range = chunk(segment, rank);
      if (range.empty() ||
          (rank == me_ ? segment.method.codec == Codec::kFp32 : segment.scatters()))
        continue;
      ops::DecodeSum op = sum_into(segment, range);
      op.terms[op.term_count++] = {wire(segment, rank, board(rank).sums[slot], range),
                                   segment.key.with(kSumOrigin)};
      stream_.run(op);
    }
  }

  int me_;
  int ranks_;
  Timeout timeout_;
  Stream& stream_;
  MakeWindow make_window_;
  std::vector<Bytes> boards_;
  std::vector<Bytes> registered_;
  std::unique_ptr<Allreduce> fallback_;
  std::vector<Piece> queue_;
  std::vector<End> ends_;
  Index finished_ = 0;   // The reductions before those in `ends_`.
  Index passed_on_ = 0;  // Those that went to the fallback.
  Index first_ = 0;      // The number of the queue's first segment.
  std::array<Index, kPhases> next_{};
  Index bytes_sent_ = 0;
};

}  // namespace

Index longest_shared_segment(Codec codec) {
  return std::min(kLongestSegment, kSlotBytes / block_bytes(codec) * kBlock);
}

std::unique_ptr<Allreduce> make_shared_allreduce(const RankInfo& self, Stream& stream,
                                                 MakeWindow make_window,
                                                 std::unique_ptr<Allreduce> fallback) {
  std::vector<Bytes> boards = make_window(sizeof(Board));
  if (boards.empty()) return fallback;
  return std::make_unique<SharedAllreduce>(self, stream, std::move(make_window), std::move(boards),
                                           std::move(fallback));
}

}  // namespace lockstep
