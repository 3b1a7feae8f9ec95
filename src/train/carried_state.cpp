#include "src/train/carried_state.h"

namespace lockstep {

void save_carried(const World& world, const ExchangePlan& plan, const Model& model, Stream& stream,
                  Index streams, io::Checkpoint& checkpoint) {
  for (const Node& node : model.nodes()) {
    if (node.layer->carried().empty()) continue;
    std::vector<float> state = read_back(stream, node.layer->carried());
    const Index width = std::ssize(state) / (2 * streams);
    for (int shard = 0; shard < plan.shards(); ++shard) {
      const Range own = piece_of({0, streams}, shard, plan.shards());
      for (const Index first : {own.begin, streams + own.begin}) {
        world.pass(std::as_writable_bytes(Floats(state).subspan(first * width, own.size() * width)),
                   shard % world.size(), 0);
      }
    }
    if (world.is_leader())
      checkpoint.arrays.push_back({"carried/" + node.name, {2, streams, width}, std::move(state)});
  }
}

void load_carried(const Model& model, Stream& stream, const io::Checkpoint& checkpoint) {
  for (const Node& node : model.nodes()) {
    const io::NamedArray* saved = checkpoint.find("carried/" + node.name);
    if (saved != nullptr && saved->values.size() == node.layer->carried().size())
      stream.copy(saved->values, node.layer->carried());
  }
  stream.synchronize();
}

}  // namespace lockstep
