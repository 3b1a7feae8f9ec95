#include "src/checkpoint/slice_exchange.h"

namespace lockstep {

void SliceExchange::add(io::NamedArray& array, Slices slices, int reader) {
  const auto shared = std::make_shared<const Slices>(std::move(slices));
  std::vector<Request>& requests = requests_[reader];
  array.for_each_stored_piece([&](Range piece) { requests.push_back({shared, piece}); });
  rounds_ = std::max(rounds_, requests.size());
  array.source = [this](Index first, Floats out) {
    if (requests_.at(job_.rank()).at(round_).piece != Range{first, first + std::ssize(out)})
      fail("a divided tensor is read out of its order.");
    run_round(out);
  };
}

void SliceExchange::serve_the_rest() {
  while (round_ < rounds_) run_round({});
}

void SliceExchange::run_round(Floats out) {
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (const auto& [reader, requests] : requests_) {
    if (round_ >= requests.size()) continue;
    const auto& [slices, piece] = requests[round_];
    const bool reads = reader == job_.rank();
    if (!reads) outgoing_[reader].resize(piece.size());
    Floats unused = outgoing_[reader];
    for (const auto& [range, rank, values] : *slices) {
      const Range common{std::max(piece.begin, range.begin), std::min(piece.end, range.end)};
      if (common.begin >= common.end || !(reads || rank == job_.rank())) continue;
      const Floats place =
          reads ? out.subspan(common.begin - piece.begin, common.size())
                : std::exchange(unused, unused.subspan(common.size())).first(common.size());
      if (values.empty()) {
        receives.push_back({rank, std::as_writable_bytes(place)});
        continue;
      }
      stream_.copy(values.subspan(common.begin - range.begin, common.size()), place);
      if (!reads) sends.push_back({reader, std::as_writable_bytes(place)});
    }
  }
  ++round_;
  stream_.synchronize();
  transport_.post(0, sends, receives);
  for (Watchdog watchdog(job_.timeout()); !transport_.complete(0);)
    watchdog.idle([] { return "other ranks' slices of a checkpoint"; });
}

}  // namespace lockstep
