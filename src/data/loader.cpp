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
      input_size_(size_of(task.input)),
      label_size_(task.loss == LossKind::kSoftmax ? 1 : 0),
      target_size_(task.loss == LossKind::kSoftmax ? 0 : task.outputs) {
  for (Slot& slot : slots_) {
    slot = {.inputs = {device, most_samples * input_size_},
            .labels = {device, most_samples * label_size_},
            .targets = {device, most_samples * target_size_},
            .uploaded = device.make_event(),
            .consumed = device.make_event()};
  }
}

double Loader::bytes_needed(const Task& task, Index most_samples) {
  const Index values = size_of(task.input) + (task.loss == LossKind::kSoftmax ? 2 : task.outputs);
  return 2 * sizeof(float) * static_cast<double>(values) * static_cast<double>(most_samples);
}

void Loader::prefetch(const Selection& selection) {
  Slot& slot = slots_[1 - in_use_];
  if (slot.holds == selection) return;
  slot.holds = selection;
  const TraceSpan span(compute_.trace, Activity::kData, "data load");
  slot.uploaded->synchronize();
  const Dataset& data = *selection.data;
  const Permutation order(selection.shuffle.value_or(Key()), data.size());
  const Index count = selection.places.size();
  for (Index i = 0; i < count; ++i) {
    const Index place = selection.places.begin + i;
    const Index sample = selection.shuffle ? order[place] : place;
    data.read_input(sample, slot.inputs.host[{i * input_size_, (i + 1) * input_size_}]);
    if (label_size_ > 0) {
      slot.labels.host.span()[i] = data.label(sample);
    } else {
      data.read_targets(sample, slot.targets.host[{i * target_size_, (i + 1) * target_size_}]);
    }
  }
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
  return {count, slot.inputs.first(count * input_size_), slot.labels.first(count * label_size_),
          slot.targets.first(count * target_size_)};
}

}  // namespace lockstep
