#include <algorithm>
#include <array>
#include <thread>

#include "collectives/outer/exchange.h"

namespace lockstep::outer {
namespace {

// Bounds what a caller's exchange must pack, and what an owner holds of others' updates.
constexpr Index kBytesOfABatch = Index{32} << 20;

// Dense updates of more than two workers go as a reduce-scatter and an all-gather, so that a rank
// sends at most two updates' worth however many there are. Others are gathered whole.
class GroupExchange : public Exchange {
 public:
  GroupExchange(const Layout& layout, Signals& signals, int rank, int ranks, Swap swap)
      : layout_(layout), signals_(signals), rank_(rank), ranks_(ranks), swap_(std::move(swap)) {}

  Gathered gather(Index round, const std::string& base, std::vector<Update> own) override {
    Gathered all{std::vector<Update>(layout_.rule().workers)};
    for (Update& update : own) all.updates[update.worker] = std::move(update);
    swap_headers(base, all.updates);
    const std::vector<Term> terms = all.terms();
    if (terms.empty()) return all;
    if (layout_.encodes_mean()) all.mean.resize(layout_.bytes());
    const std::vector<Piece>& pieces = layout_.pieces();
    for (Range batch; batch.end < std::ssize(pieces);) {
      batch = {batch.end, piece_at(pieces[batch.end].bytes.begin + kBytesOfABatch)};
      if (layout_.encodes_mean()) {
        reduce(round, batch, terms, all);
        continue;
      }
      for (const Term& term : terms) {
        std::vector<std::byte>& bytes = all.updates[term.worker].bytes;
        bytes.resize(layout_.bytes());
        post_to_all(term.worker % ranks_, slice(Bytes(bytes), bytes_of(batch)));
      }
      flush();
    }
    return all;
  }

 private:
  struct Header {
    Index samples;
    std::int32_t is_last;
    std::int32_t has_diverged;
    std::array<char, 32> base;
  };

  void swap_headers(const std::string& base, std::vector<Update>& updates) {
    std::vector<Header> headers(updates.size());
    for (int worker = 0; worker < std::ssize(updates); ++worker) {
      const Update& update = updates[worker];
      Header& header = headers[worker];
      header = {update.samples, update.is_last ? 1 : 0, update.has_diverged ? 1 : 0};
      base.copy(header.base.data(), header.base.size());
      post_to_all(worker % ranks_, std::as_writable_bytes(std::span(&header, 1)));
    }
    flush();
    for (int worker = 0; const Header& header : headers) {
      if (header.has_diverged != 0) throw Diverged(fmt::format("worker {}", worker));
      if (header.base != headers.front().base)
        throw RoundError(
            ExitStatus::kFailed,
            fmt::format("the shared weights of worker {} differ from those of worker 0.", worker));
      Update& update = updates[worker];
      update.worker = worker++;
      update.samples = header.samples;
      update.is_last = header.is_last != 0;
    }
  }

  void reduce(Index round, Range batch, const std::vector<Term>& terms, Gathered& all) {
    const Range mine = bytes_of(owned_by(rank_, batch));
    std::vector<std::vector<std::byte>> received;
    std::vector<ConstBytes> parts;
    for (const Term& term : terms) {
      const Bytes update(all.updates[term.worker].bytes);
      if (term.worker % ranks_ != rank_) {
        parts.emplace_back(received.emplace_back(mine.size()));
        receives_.push_back({term.worker % ranks_, received.back()});
        continue;
      }
      parts.emplace_back(slice(update, mine));
      for (int owner = 0; owner < ranks_; ++owner) {
        if (owner != rank_)
          sends_.push_back({owner, slice(update, bytes_of(owned_by(owner, batch)))});
      }
    }
    flush();
    layout_.for_each(owned_by(rank_, batch), [&](const Piece& piece, Floats values) {
      std::vector<Term> own = terms;
      for (size_t i = 0; i < own.size(); ++i)
        own[i].wire = parts[i].subspan(piece.bytes.begin - mine.begin, piece.bytes.size());
      layout_.sum(piece, round, own, values);
      layout_.encode(piece, round, Layout::kMean, values, slice(Bytes(all.mean), piece.bytes));
    });
    for (int owner = 0; owner < ranks_; ++owner)
      post_to_all(owner, slice(Bytes(all.mean), bytes_of(owned_by(owner, batch))));
    flush();
  }

  // The first piece that starts at or after this byte.
  Index piece_at(Index byte) const {
    const std::vector<Piece>& pieces = layout_.pieces();
    return std::ranges::lower_bound(pieces, byte, {},
                                    [](const Piece& piece) { return piece.bytes.begin; }) -
           pieces.begin();
  }

  Range bytes_of(Range pieces) const {
    if (pieces.empty()) return {};
    return {layout_.pieces()[pieces.begin].bytes.begin, layout_.pieces()[pieces.end - 1].bytes.end};
  }

  Range owned_by(int rank, Range batch) const {
    const Range bytes = piece_of(bytes_of(batch), rank, ranks_);
    return {piece_at(bytes.begin), piece_at(bytes.end)};
  }

  void post_to_all(int sender, Bytes bytes) {
    if (sender != rank_) return receives_.push_back({sender, bytes});
    for (int n = 1; n < ranks_; ++n) sends_.push_back({(rank_ + n) % ranks_, bytes});
  }

  void flush() {
    if (ranks_ > 1) swap_(sends_, receives_);
    for (const Message& message : sends_) signals_.bytes_sent += std::ssize(message.bytes);
    for (const Message& message : receives_) signals_.bytes_received += std::ssize(message.bytes);
    sends_.clear();
    receives_.clear();
  }

  const Layout& layout_;
  Signals& signals_;
  int rank_;
  int ranks_;
  Swap swap_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
};

}  // namespace

std::unique_ptr<Exchange> make_group_exchange(const Layout& layout, Signals& signals, int rank,
                                              int ranks, Swap swap) {
  return std::make_unique<GroupExchange>(layout, signals, rank, ranks, std::move(swap));
}

// It has no time-out, since other workers may be many steps behind. The thread that trains has one.
Swap make_swap(const ProcessGroup& group, Signals& signals) {
  const int tag = group.size() > 1 ? group.reserve_tags() : 0;
  return [group, tag, &signals](std::span<const Message> sends, std::span<const Message> receives) {
    Network& network = *group.network();
    const Index largest = network.eager_limit() > 0 ? network.eager_limit() : Index{1} << 20;
    std::vector<Network::Request> requests;
    const auto post = [&](std::span<const Message> messages, auto call) {
      for (const Message& message : messages) {
        for_each_piece(std::ssize(message.bytes), largest, [&](Range piece) {
          requests.push_back(std::invoke(call, network, group.members()[message.peer], tag,
                                         slice(message.bytes, piece)));
        });
      }
    };
    post(receives, &Network::receive);
    post(sends, &Network::send);
    for (const Network::Request request : requests) {
      while (!network.test(request))
        std::this_thread::sleep_for(std::chrono::microseconds(signals.is_awaited ? 50 : 500));
      ++signals.progress;
    }
  };
}

Index group_bytes_per_round(const Layout& layout, int ranks) {
  const Index own = ceil_div(layout.rule().workers, ranks);
  return layout.encodes_mean() ? (own + 1) * (ranks - 1) * layout.bytes() / ranks
                               : own * (ranks - 1) * layout.bytes();
}

}  // namespace lockstep::outer
