#include "src/checkpoint/restore.h"

#include "src/checkpoint/open.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

template <class T>
void share_length(const ProcessGroup& group, std::vector<T>& values) {
  size_t length = values.size();
  group.broadcast(length);
  values.resize(length);
}

using Arrays = std::vector<const io::NamedArray*>;

// The arrays whose mean the tensor starts from: usually one, and none if it stays as it is.
Arrays sources_of(const StateTensor& tensor, const io::Checkpoint& checkpoint) {
  using enum StateTensor::IfAbsent;
  const io::NamedArray* array = checkpoint.find(tensor.path);
  if (tensor.if_absent == kKeep && (array == nullptr || array->shape != tensor.shape)) return {};
  Arrays sources;
  if (array != nullptr) {
    sources = {array};
  } else if (tensor.if_absent == kMeanOfShards) {
    const std::string name = tensor.path.substr(fmt::format("shards/{}/", tensor.shard).size());
    while ((array = checkpoint.find(fmt::format("shards/{}/{}", sources.size(), name))) != nullptr)
      sources.push_back(array);
  }
  if (sources.empty())
    refuse("{} has no /{}, which the model needs.", checkpoint.name, tensor.path);
  for (const io::NamedArray* source : sources) {
    if (source->shape == tensor.shape) continue;
    refuse("{}: /{} has the shape {}, and the model needs {}.", checkpoint.name, source->path,
           format_shape(source->shape), format_shape(tensor.shape));
  }
  return sources;
}

void read_mean(const Arrays& sources, Index first, Floats out) {
  if (sources.size() == 1) return sources.front()->read(first, out);
  std::ranges::fill(out, 0);
  std::vector<float> term(out.size());
  for (const io::NamedArray* source : sources) {
    source->read(first, term);
    for (size_t i = 0; i < out.size(); ++i)
      out[i] += 1 / static_cast<float>(sources.size()) * term[i];
  }
}

}  // namespace

void share_checkpoint(const ProcessGroup& group, io::Checkpoint& checkpoint) {
  group.broadcast(checkpoint.kind);
  group.broadcast(checkpoint.name);
  group.broadcast(checkpoint.format_version);
  std::vector<std::pair<std::string, std::string>> texts(checkpoint.texts.begin(),
                                                         checkpoint.texts.end());
  share_length(group, texts);
  for (auto& [name, text] : texts) {
    group.broadcast(name);
    group.broadcast(text);
    checkpoint.texts[name] = text;
  }
  share_length(group, checkpoint.arrays);
  for (io::NamedArray& array : checkpoint.arrays) {
    group.broadcast(array.path);
    group.broadcast(array.is_int8);
    group.broadcast(array.type);
    group.broadcast(array.shape);
  }
}

io::Checkpoint open_shared_model(const Job& job, const io::Path& path) {
  io::Checkpoint checkpoint;
  run_on_leader(job, [&] { checkpoint = open_checkpoint(path, io::ReadMode::kModel); });
  share_checkpoint(job, checkpoint);
  return checkpoint;
}

void take_stored_types(const Parameters& parameters, const io::Checkpoint& checkpoint) {
  for (Parameter* parameter : parameters.all()) {
    const io::NamedArray* array = checkpoint.find("model/" + parameter->name);
    if (array != nullptr) parameter->stored_type = array->type;
  }
}

void check_holds(const io::Checkpoint& checkpoint, const StateDict& state) {
  for (const StateTensor& tensor : state) sources_of(tensor, checkpoint);
}

// A shard's tensors go to all ranks too, so that none waits in silence while others are served.
void restore(const ProcessGroup& group, const io::Checkpoint& checkpoint, const StateDict& state,
             Stream& stream) {
  std::vector<float> values;
  for (const StateTensor& tensor : state) {
    const Arrays sources = sources_of(tensor, checkpoint);
    for_each_piece(sources.empty() ? 0 : tensor.range.size(), io::kArrayPiece, [&](Range piece) {
      values.resize(piece.size());
      if (group.is_leader()) read_mean(sources, tensor.range.begin + piece.begin, values);
      group.broadcast_bytes(std::as_writable_bytes(std::span(values)));
      tensor.write(stream, piece.begin, values);
    });
  }
}

Index restore_workers(const Job& job, PartStore& parts, const std::vector<WorkerState>& workers,
                      const std::function<StateDict()>& list_state, Stream& stream) {
  std::set<int> led;
  for (const WorkerState& worker : workers) {
    if (worker.ranks.group.is_leader()) led.insert(worker.ranks.number);
  }
  std::map<int, io::Checkpoint> states = parts.fetch(led);
  Index without_state = 0;
  for (const WorkerState& worker : workers) {
    const WorkerRanks& ranks = worker.ranks;
    io::Checkpoint& own = states[ranks.number];
    share_checkpoint(ranks.group, own);
    StateDict state;
    try {
      worker.position = position_in(own);
      state = state_of_worker(list_state(), ranks.number);
      check_holds(own, state);
    } catch (const Error&) {  // It has no parts, or they are those of another optimizer.
      worker.position = {};
      without_state += ranks.group.is_leader() ? 1 : 0;
      continue;
    }
    job.while_busy([&] { restore(ranks.group, own, state, stream); });
  }
  const std::vector<Index> counts = job.all_gather(without_state);
  return std::accumulate(counts.begin(), counts.end(), Index{0});
}

}  // namespace lockstep
