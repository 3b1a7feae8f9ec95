#include "src/train/sampler.h"

namespace lockstep {

Sampler::Sampler(const Dataset& data, const Task& task, const TrainSettings& settings, int shards)
    : sites_(settings.exchange.local.sites),
      data_(&data),
      order_(settings.key(Purpose::kOrder)),
      shards_(shards),
      batch_(settings.batch),
      epoch_size_(settings.epoch_size > 0 ? settings.epoch_size : data.size()),
      streams_(task.streams ? batch_ : 0),
      micro_batch_(ceil_div(
          own_part({0, task.streams ? batch_ : std::min(batch_, epoch_size_)}).size(), shards)),
      context_(task.input.front()) {
  if (settings.micro_batch > 0) micro_batch_ = std::min(micro_batch_, settings.micro_batch);
}

std::set<PassShape> Sampler::passes() const {
  std::set<PassShape> shapes;
  for (const Index offset : {Index{0}, (epoch_size_ - 1) / batch_ * batch_}) {
    for (int shard = 0; shard < shards_; ++shard) {
      for_each_piece(shard_at({.offset = offset}, shard).size(), micro_batch_, [&](Range some) {
        shapes.insert({some.size(), true, some.begin > 0});
      });
    }
  }
  for (const Index length : data_->planned_lengths()) shapes.insert({1, true, false, length});
  return shapes;
}

Range Sampler::batch_at(const TrainState& state) const {
  return {state.offset, std::min(state.offset + batch_, epoch_size_)};
}

TrainState Sampler::after_batch(TrainState state) const {
  ++state.step;
  state.offset = batch_at(state).end % epoch_size_;
  if (state.offset == 0) ++state.epochs_done;
  return state;
}

Range Sampler::shard_at(const TrainState& state, int shard) const {
  const Range batch = batch_at(state);
  if (shard >= shards_) return {};
  if (streams_ == 0) return part_of(batch, shard);
  // A stream stays with its shard in a short batch too.
  const Range own = part_of({batch.begin, batch.begin + batch_}, shard);
  return {std::min(own.begin, batch.end), std::min(own.end, batch.end)};
}

Index Sampler::samples_of_site(int site, Range steps) const {
  Index samples = 0;
  for (Index step = steps.begin; step < steps.end; ++step) {
    const Range batch = batch_at({.offset = step % ceil_div(epoch_size_, batch_) * batch_});
    const Range own =
        sites_.share_of(streams_ > 0 ? Range{batch.begin, batch.begin + batch_} : batch, site);
    samples += std::min(own.end, batch.end) - std::min(own.begin, batch.end);
  }
  return samples;
}

Selection Sampler::select(const TrainState& state, Range indices) const {
  const Index before = state.epochs_done * epoch_size_;
  return {data_, order_, {before + indices.begin, before + indices.end}, streams_};
}

Selection Sampler::first_micro_batch(const TrainState& state, Range indices) const {
  Selection some =
      select(state, {indices.begin, std::min(indices.begin + micro_batch_, indices.end)});
  Index rows = some.rows(some.indices);
  for (Range& taken = some.indices; data_->is_packed() && taken.size() < indices.size();
       ++taken.end) {
    rows += some.rows({taken.end, taken.end + 1});
    if (rows > micro_batch_ * context_) break;
  }
  return some;
}

}  // namespace lockstep
