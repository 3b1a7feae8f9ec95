#include "src/data/loader.h"

#include "ops/trace.h"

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
    : compute_(compute),
      uploads_(device.make_stream()),
      input_size_(task.ids > 0 ? 0 : size_of(task.input)),
      id_size_(size_of(task.input) - input_size_),
      label_size_(task.labels_in_sample()),
      target_size_(label_size_ > 0 ? 0 : task.outputs) {
  for (Slot& slot : slots_) {
    slot = {.inputs = {device, most_samples * input_size_},
            .ids = std::vector<Index>(most_samples * id_size_),
            .labels = {device, most_samples * label_size_},
            .targets = {device, most_samples * target_size_},
            .uploaded = device.make_event(),
            .consumed = device.make_event()};
    std::ranges::fill(slot.targets.host.span(), 0.0F);  // Samples to predict for have none.
  }
}

double Loader::bytes_needed(const Task& task, Index most_samples) {
  const Index values =
      size_of(task.input) + (takes_classes(task.loss) ? 2 * task.labels_in_sample() : task.outputs);
  return 2 * sizeof(float) * static_cast<double>(values) * static_cast<double>(most_samples);
}

void Loader::prefetch(const Selection& selection) {
  Slot& slot = slots_[1 - in_use_];
  if (slot.holds == selection) return;
  slot.holds = selection;
  const TraceSpan span(compute_.trace, Activity::kData, "data load");
  slot.uploaded->synchronize();
  const Index count = selection.places.size();
  selection.read(
      {slot.inputs.host.span(), slot.ids, slot.labels.host.span(), slot.targets.host.span()});
  uploads_->wait(*slot.consumed);
  slot.inputs.upload(*uploads_, count * input_size_);
  slot.labels.upload(*uploads_, count * label_size_);
  slot.targets.upload(*uploads_, count * target_size_);
  uploads_->record(*slot.uploaded);
}

Batch Loader::fetch(const Selection& selection) {
  prefetch(selection);
  compute_.record(*slots_[in_use_].consumed);
  in_use_ = 1 - in_use_;
  const Slot& slot = slots_[in_use_];
  compute_.wait(*slot.uploaded);
  const Index count = selection.places.size();
  return {count,
          slot.inputs.first(count * input_size_),
          slot.labels.first(count * label_size_),
          slot.targets.first(count * target_size_),
          {ConstIndices(slot.ids).first(count * id_size_),
           slot.labels.host.first(count * label_size_)}};
}

}  // namespace lockstep
