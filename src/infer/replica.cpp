#include "src/infer/replica.h"

namespace lockstep {

Replica::Replica(Device& on, Model built, const Task& for_task, const Capacity& capacity)
    : device(on),
      task(for_task),
      stream(device.make_stream()),
      model(std::move(built)),
      loss(task.loss, device, capacity.samples * std::max<Index>(1, task.labels_in_sample())),
      loader(device, *stream, task, capacity.samples) {
  model.allocate(device, *stream, capacity);
  loss.counts_top_five = task.has_many_classes();
  if (!task.schema || !is_regression(task.loss)) return;
  std::vector<float> units;
  for (const Column& target : task.schema->targets)
    units.push_back(static_cast<float>(target.deviation));
  target_units = {device, std::ssize(units)};
  loss.units = target_units.send(*stream, units);
}

void Replica::weigh_classes(const std::vector<float>& weights) {
  if (weights.empty()) return;
  class_weights = {device, std::ssize(weights)};
  loss.class_weights = ConstTensor(class_weights.send(*stream, weights)).with_columns(1);
}

std::string check_replica_fits(const Job& job, const Device& device, const Model& model,
                               const Task& task, Index most_samples, int copies) {
  const DType type = working_type(model.precision());
  const Index working_copies =
      type == DType::kFp32 ? 0 : element_bytes(type) + device.packed_bytes_of_a_weight();
  const Parameters& parameters = model.parameters();
  const Index frozen = parameters.flat_size() - parameters.unfrozen_size();
  const double weights =
      sizeof(float) * static_cast<double>(parameters.unfrozen_size() * copies + frozen) +
      static_cast<double>(working_copies * (parameters.decaying().size() + frozen));
  const double activations =
      model.activation_bytes(most_samples, copies > 1) + Loader::bytes_needed(task, most_samples);
  const double sharing = device.is_host() ? static_cast<double>(job.neighbours().size()) : 1;
  const double available = static_cast<double>(device.available_bytes()) / sharing;
  if (weights + activations <= available) {
    return fmt::format(
        "memory: {} on each rank: {} for weights and their state, and {} for the activations of {} "
        "({} if none shared memory)",
        format_bytes(weights + activations), format_bytes(weights), format_bytes(activations),
        count_of(most_samples, "sample"),
        format_bytes(model.activation_bytes(most_samples, copies > 1, false) +
                     Loader::bytes_needed(task, most_samples)));
  }
  refuse(
      "the model does not fit in memory: each rank has {}, and needs {} for {} and {} for the "
      "activations of {}. Use a smaller {}.",
      format_bytes(available), format_bytes(weights),
      count_of(model.parameters().count(), "parameter"), format_bytes(activations),
      count_of(most_samples, "sample"), weights < available ? "--micro-batch" : "--model");
}

}  // namespace lockstep
