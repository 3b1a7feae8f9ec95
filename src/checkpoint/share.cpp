#include "src/checkpoint/share.h"

#include "src/job/together.h"

namespace lockstep {
namespace {

template <class T>
void share_length(const World& world, std::vector<T>& values) {
  size_t length = values.size();
  world.broadcast(length);
  values.resize(length);
}

template <class T>
void share_values(const World& world, std::vector<T>& values) {
  share_length(world, values);
  world.broadcast_bytes(std::as_writable_bytes(std::span(values)));
}

}  // namespace

void share_checkpoint(const World& world, io::Checkpoint& checkpoint) {
  world.broadcast(checkpoint.kind);
  world.broadcast(checkpoint.name);
  std::vector<std::pair<std::string, std::string>> texts(checkpoint.texts.begin(),
                                                         checkpoint.texts.end());
  share_length(world, texts);
  for (auto& [name, text] : texts) {
    world.broadcast(name);
    world.broadcast(text);
    checkpoint.texts[name] = text;
  }
  share_length(world, checkpoint.arrays);
  for (io::NamedArray& array : checkpoint.arrays) {
    world.broadcast(array.path);
    world.broadcast(array.is_int8);
    share_values(world, array.shape);
    share_values(world, array.values);
  }
}

io::Checkpoint read_shared_checkpoint(const World& world, const io::Path& path) {
  io::Checkpoint checkpoint;
  by_leader(world, [&] { checkpoint = io::read_checkpoint(path); });
  share_checkpoint(world, checkpoint);
  return checkpoint;
}

}  // namespace lockstep
