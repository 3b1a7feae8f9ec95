#include "src/data/loader.h"

#include "ops/base/trace.h"

namespace lockstep {

template <class T>
Loader::Staged<T>::Staged(Device& device, Index size)
    : host(device, size), on_device(device, device.is_host() ? 0 : size) {}

template <class T>
std::span<const T> Loader::Staged<T>::first(Index count) const {
  return on_device.size() > 0 ? on_device.first(count) : host.first(count);
}

template <class T>
void Loader::Staged<T>::upload(Stream& stream, Index count) const {
  if (on_device.size() > 0) stream.copy(host.first(count), on_device.span());
}

Loader::Loader(Device& device, Stream& compute, const Task& task, Index most_samples)
    : on_host_(device.is_host()),
      compute_(compute),
      uploads_(device.make_stream()),
      input_size_(task.ids > 0 ? 0 : size_of(task.input)),
      id_size_(size_of(task.input) - input_size_),
      label_size_(task.labels_in_sample()),
      target_size_(label_size_ > 0 ? 0 : task.outputs) {
  for (Slot& slot : slots_) {
    slot = {.inputs = {device, most_samples * input_size_},
            .bytes = {device, on_host_ ? 0 : most_samples * input_size_},
            .ids = std::vector<Index>(most_samples * id_size_),
            .labels = {device, most_samples * label_size_},
            .targets = {device, most_samples * target_size_},
            .uploaded = device.make_event(),
            .consumed = device.make_event()};
    std::ranges::fill(slot.targets.host.span(), 0.0F);  // Unlabelled samples leave them.
  }
  std::vector<float> factors = task.normalization.mean;
  if (on_host_ || factors.empty()) return;
  for (const float deviation : task.normalization.deviation) factors.push_back(1 / deviation);
  normalization_memory_ = {device, std::ssize(factors)};
  normalization_ = ConstTensor(normalization_memory_.send(*uploads_, factors))
                       .with_columns(std::ssize(factors) / 2);
}

double Loader::bytes_needed(const Task& task, Index most_samples) {
  const Index values =
      size_of(task.input) + (takes_classes(task.loss) ? 2 * task.labels_in_sample() : task.outputs);
  return 2 * sizeof(float) * static_cast<double>(values) * static_cast<double>(most_samples);
}

// Returns the slot's staging buffer if its samples are uploaded as uint8, and else nothing.
std::span<std::uint8_t> Loader::bytes_on_host(const Slot& slot) const {
  if (on_host_ || !slot.holds.data->has_bytes()) return {};
  return {reinterpret_cast<std::uint8_t*>(slot.inputs.host.span().data()),
          static_cast<size_t>(slot.holds.indices.size() * input_size_)};
}

Index Loader::tokens_in(const Slot& slot, Index of_a_sample) {
  return slot.segments.empty() ? slot.holds.indices.size() * of_a_sample : slot.segments.back().end;
}

void Loader::read_ahead(const Selection& selection) {
  constexpr Index kLeastValues = Index{1} << 16;  // Fewer do not pay for starting a thread.
  Slot& slot = slots_[1 - in_use_];
  if (selection.indices.empty() || slot.holds == selection) return;
  slot.readers.clear();
  slot.holds = selection;
  slot.uploaded->synchronize();
  slot.segments.clear();
  for (Index at = selection.indices.begin, row = 0;
       selection.data->is_packed() && at < selection.indices.end; ++at)
    row = slot.segments.emplace_back(Range{row, row + selection.rows({at, at + 1})}).end;
  const SampleBuffers buffers{.inputs = slot.inputs.host.span(),
                              .ids = slot.ids,
                              .labels = slot.labels.host.span(),
                              .targets = slot.targets.host.span(),
                              .bytes = bytes_on_host(slot)};
  const Index values = selection.indices.size() * (input_size_ + id_size_);
  const bool is_slow = selection.data->is_slow_to_read();
  const Index parts = is_slow    ? std::min<Index>(threads, selection.indices.size())
                      : on_host_ ? 1
                                 : std::min<Index>(threads, ceil_div(values, kLeastValues));
  // A CPU's threads are all busy with the model, so there `prefetch` does any quick reading.
  const std::launch when = on_host_ && !is_slow ? std::launch::deferred : std::launch::async;
  for (Index part = 0; part < parts; ++part) {
    slot.readers.push_back(std::async(
        when, [=] { selection.read(buffers, piece_of(selection.indices, part, parts)); }));
  }
}

void Loader::prefetch(const Selection& selection) {
  read_ahead(selection);
  Slot& slot = slots_[1 - in_use_];
  if (slot.readers.empty()) return;
  const TraceSpan span(compute_.trace, Activity::kData, "data load");
  const Selection wanted = std::exchange(slot.holds, {});  // If a reader fails, it holds nothing.
  for (std::future<void>& reader : std::exchange(slot.readers, {})) reader.get();
  slot.holds = wanted;
  const Index count = slot.holds.indices.size();
  uploads_->wait(*slot.consumed);
  if (const std::span<std::uint8_t> bytes = bytes_on_host(slot); !bytes.empty()) {
    uploads_->copy(bytes, slot.bytes.span());
    uploads_->run(ops::ScaleBytes{slot.bytes.first(std::ssize(bytes)), normalization_,
                                  slot.inputs.on_device.first(std::ssize(bytes))});
  } else {
    slot.inputs.upload(*uploads_, count * input_size_);
  }
  slot.labels.upload(*uploads_, tokens_in(slot, label_size_));
  slot.targets.upload(*uploads_, count * target_size_);
  uploads_->record(*slot.uploaded);
}

Batch Loader::fetch(const Selection& selection) {
  prefetch(selection);
  compute_.record(*slots_[in_use_].consumed);
  in_use_ = 1 - in_use_;
  const Slot& slot = slots_[in_use_];
  compute_.wait(*slot.uploaded);
  const Index count = selection.indices.size();
  return {count,
          slot.inputs.first(count * input_size_),
          slot.labels.first(tokens_in(slot, label_size_)),
          slot.targets.first(count * target_size_),
          {ConstIndices(slot.ids).first(tokens_in(slot, id_size_)),
           slot.labels.host.first(tokens_in(slot, label_size_))},
          slot.segments};
}

}  // namespace lockstep
