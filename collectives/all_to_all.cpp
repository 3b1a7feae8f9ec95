#include "collectives/all_to_all.h"

#include <numeric>
#include <utility>

namespace lockstep {
namespace {

// Gathers the messages of all lanes until `flush`, which must come before any lane's next round.
template <Memory kMemory>
class PackingTransport : public Transport {
 public:
  PackingTransport(int ranks, Device& device, Stream& stream, AllToAll exchange)
      : device_(device), stream_(stream), exchange_(std::move(exchange)), out_(ranks), in_(ranks) {}

  void post(int /*lane*/, std::span<const Message> sends,
            std::span<const Message> receives) override {
    for (const Message& message : sends) out_.add(message);
    for (const Message& message : receives) in_.add(message);
  }
  bool complete(int /*lane*/) override { return true; }

  void flush() {
    const Bytes send = out_.packed.at_least(out_.total(), device_, stream_);
    const Bytes receive = in_.packed.at_least(in_.total(), device_, stream_);
    out_.drain(send, [&](Bytes message, Bytes packed) { stream_.run(ops::Copy{message, packed}); });
    if (kMemory == Memory::kHost) stream_.synchronize();
    exchange_.call(send, out_.bytes, receive, in_.bytes, stream_);
    in_.drain(receive, [&](Bytes message, Bytes packed) {
      stream_.run(ops::Copy{packed, message});
    });
    std::ranges::fill(out_.bytes, 0);
    std::ranges::fill(in_.bytes, 0);
  }

 private:
  struct Direction {
    explicit Direction(int ranks) : messages(ranks), bytes(ranks) {}

    void add(const Message& message) {
      messages[message.peer].push_back(message.bytes);
      bytes[message.peer] += message.bytes.size();
    }
    Index total() const { return static_cast<Index>(std::reduce(bytes.begin(), bytes.end())); }

    // Shows each message with its part of `all`, and forgets it.
    template <class Visit>
    void drain(Bytes all, const Visit& visit) {
      for (std::vector<Bytes>& of_peer : messages) {
        for (const Bytes message : of_peer)
          visit(message, std::exchange(all, all.subspan(message.size())).first(message.size()));
        of_peer.clear();
      }
    }

    std::vector<std::vector<Bytes>> messages;  // By peer.
    std::vector<size_t> bytes;
    Buffer<std::byte, kMemory> packed;
  };

  Device& device_;
  Stream& stream_;
  AllToAll exchange_;
  Direction out_;
  Direction in_;
};

template <Memory kMemory>
class AllToAllEngine : public Executor {
 public:
  AllToAllEngine(const RankInfo& self, Device& device, Stream& stream,
                 PackingTransport<kMemory>* transport)
      : Executor(self, device, stream, std::unique_ptr<Transport>(transport),
                 {.segment = kSegment, .lanes = kLanes, .is_eager = false}),
        transport_(transport) {}

  void start(const Reduction& reduction) override {
    for_each_piece(std::ssize(reduction.output), kSegment,
                   [&](Range range) { waiting_.push_back(reduction.part(range)); });
  }
  bool progress() override { return false; }
  bool is_idle() const override { return waiting_.empty(); }
  bool has_done(Index /*reductions*/) const override { return is_idle(); }
  void finish_first(Index /*reductions*/) override { finish(); }

  void finish() override {
    Index bytes = 0;
    for (int segments = 0; const Reduction& segment : std::exchange(waiting_, {})) {
      const Index own = encoded_bytes(segment.method.codec, std::ssize(segment.output));
      if (segments == kLanes || bytes + own > kBytesOfABatch) {
        run_batch();
        bytes = segments = 0;
      }
      Executor::start(segment);
      bytes += own;
      ++segments;
    }
    run_batch();
  }

 private:
  static constexpr Index kSegment = Index{1} << 22;
  static constexpr int kLanes = 256;
  // Encoded. The scratch and the two packed buffers take up to five times as much.
  static constexpr Index kBytesOfABatch = Index{32} << 20;

  // A schedule has as many rounds on every rank, so all make the same number of exchanges.
  void run_batch() {
    share_scratch();
    while (Executor::progress() && !Executor::is_idle()) transport_->flush();
    Executor::finish();
  }

  std::vector<Reduction> waiting_;
  PackingTransport<kMemory>* transport_;
};

template <Memory kMemory>
std::unique_ptr<Allreduce> make_engine(const RankInfo& self, Device& device, Stream& stream,
                                       AllToAll exchange) {
  return std::make_unique<AllToAllEngine<kMemory>>(
      self, device, stream,
      new PackingTransport<kMemory>(self.topology.ranks(), device, stream, std::move(exchange)));
}

}  // namespace

std::unique_ptr<Allreduce> make_all_to_all_engine(const RankInfo& self, Device& device,
                                                  Stream& stream, AllToAll exchange) {
  const auto make =
      exchange.memory == Memory::kHost ? make_engine<Memory::kHost> : make_engine<Memory::kDevice>;
  return make(self, device, stream, std::move(exchange));
}

}  // namespace lockstep
