#include "src/sync/host_weights.h"

namespace lockstep {

std::vector<outer::TensorInfo> averaged_tensors(const Parameters& parameters) {
  std::vector<outer::TensorInfo> tensors;
  for (const Parameter* parameter : parameters.all()) {
    if (parameter->is_frozen) continue;
    tensors.push_back({parameter->name, parameter->shape,
                       parameter->role == Parameter::Role::kStatistics ? outer::Role::kStatistics
                       : parameter->role == Parameter::Role::kTable    ? outer::Role::kTable
                       : parameter->is_embedding                       ? outer::Role::kEmbedding
                                                                       : outer::Role::kWeight});
  }
  return tensors;
}

HostWeights::HostWeights(const SyncContext& context, ProcessGroup worker)
    : context_(context),
      worker_(std::move(worker)),
      // A group of one rank does not know that rank's place in the job.
      first_rank_(worker_.is_leader() ? context.group.rank() : worker_.members().front()),
      tensors_(context.parameters.state_dict()),
      // A CPU's piece stays in its cache. A GPU's makes up for the wait that each one costs.
      piece_(context.device, std::min(context.parameters.flat_size(),
                                      Index{1} << (context.device.is_host() ? 17 : 22))) {
  std::erase_if(tensors_, [](const StateTensor& tensor) { return tensor.is_frozen; });
}

void HostWeights::read(Floats all) {
  walk(true, false,
       [&](Index first, Floats values) { std::ranges::copy(values, all.begin() + first); });
}

void HostWeights::write(ConstFloats all) {
  walk(false, true, [&](Index first, Floats values) {
    std::ranges::copy(all.subspan(first, values.size()), values.begin());
  });
}

void HostWeights::walk(bool reads, bool writes, const Visit& visit) {
  Parameters& parameters = context_.parameters;
  parameters.wait_for_weights(nullptr);
  for (Index first = 0; const StateTensor& tensor : tensors_) {
    for_each_piece(tensor.range.size(), piece_.size(), [&](Range piece) {
      const Floats values = piece_.first(piece.size());
      if (reads) gather(tensor, piece, values);
      if (worker_.is_leader()) visit(first + piece.begin, values);
      if (!writes) return;
      worker_.broadcast_bytes(std::as_writable_bytes(values));
      tensor.write(context_.stream, piece.begin, values);
    });
    first += tensor.range.size();
  }
  if (writes) parameters.refresh_working_copy(context_.stream);
}

// Under a partition every node has all slices, so the first rank takes those of its own.
void HostWeights::gather(const StateTensor& tensor, Range piece, Floats out) const {
  const ProcessGroup& job = context_.group;
  const auto download = [&](ConstFloats from, Floats to) {
    context_.stream.copy(from, to);
    context_.stream.synchronize();
  };
  if (tensor.slices.empty() && worker_.is_leader()) download(slice(tensor.values, piece), out);
  if (job.topology().node_of[job.rank()] != job.topology().node_of[first_rank_]) return;
  for (const auto& [range, rank, values] : tensor.slices) {
    const Range common{std::max(piece.begin, range.begin), std::min(piece.end, range.end)};
    if (common.empty()) continue;
    const int owner = rank == StateTensor::kAll ? first_rank_ : rank;
    const Floats place = out.subspan(common.begin - piece.begin, common.size());
    if (owner == job.rank())
      download(values.subspan(common.begin - range.begin, common.size()), place);
    if (owner != first_rank_) job.send(std::as_writable_bytes(place), owner, first_rank_);
  }
}

void HostWeights::add_to(StateDict& state, const std::string& folder, Floats all) const {
  constexpr std::string_view kModel = "model";
  for (Index first = 0; const StateTensor& tensor : tensors_) {
    StateTensor& entry = state.emplace_back(
        StateTensor{folder + tensor.path.substr(kModel.size()), tensor.shape, tensor.range});
    const Floats values = worker_.is_leader() ? all.subspan(first, tensor.range.size()) : Floats();
    if (worker_.size() > 1) {
      entry.slices = {{tensor.range, first_rank_, values}};
    } else {
      entry.values = values;
    }
    first += tensor.range.size();
  }
}

}  // namespace lockstep
