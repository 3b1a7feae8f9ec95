#include "src/sync/vote.h"

#include "ops/base/trace.h"

namespace lockstep {
namespace {

std::string folder_of(int shard) { return fmt::format("shards/{}/momentum", shard); }

}  // namespace

Voter::Voter(const World& world, const OptimizerSettings& settings, const ExchangePlan& plan,
             const Parameters& parameters, Device& device, Stream& stream)
    : world_(world),
      shard_count_(plan.shards()),
      parameters_(parameters),
      stream_(stream),
      ballot_{.beta1 = settings.first_decay(),
              .beta2 = settings.second_decay(),
              .clip_value = static_cast<float>(settings.clip_value),
              .clip = {.limit = static_cast<float>(settings.clip_norm)}} {
  for (int shard = world.rank(); shard < shard_count_; shard += world.size()) {
    shards_.push_back({{device, parameters.trained().end}, {device, parameters.trained().end}});
    stream.zero(shards_.back().momentum.span());
  }
}

void Voter::begin_pass(int pass, float scale, const double* squares) {
  pass_ = pass;
  ballot_.gradient_scale = scale;
  ballot_.clip.squares = squares;
  if (pass < std::ssize(shards_)) shards_[pass].has_voted = scale > 0;
}

void Voter::cast(Range range) {
  range.end = std::min(range.end, parameters_.trained().end);
  if (ballot_.gradient_scale == 0 || range.empty()) return;
  const TraceSpan span(stream_, Activity::kCompute, "ballot");
  ballot_.gradient = slice(parameters_.gradient(), range);
  ballot_.momentum = shards_[pass_].momentum[range];
  ballot_.next_momentum = shards_[pass_].next[range];
  stream_.run(ballot_);
}

void Voter::commit() {
  for (Shard& shard : shards_) {
    if (shard.has_voted) std::swap(shard.momentum, shard.next);
  }
}

void Voter::save(io::Checkpoint& checkpoint) const {
  for (int shard = 0; shard < shard_count_; ++shard) {
    const int owner = shard % world_.size();
    if (world_.rank() != owner && !world_.is_leader()) continue;
    // The leader reads a momentum of its own just for the names and shapes.
    io::Checkpoint part;
    parameters_.save(stream_,
                     shards_[world_.rank() == owner ? shard / world_.size() : 0].momentum.span(),
                     folder_of(shard), part);
    for (io::NamedArray& array : part.arrays) {
      world_.pass(std::as_writable_bytes(std::span(array.values)), owner, 0);
      if (world_.is_leader()) checkpoint.arrays.push_back(std::move(array));
    }
  }
}

bool Voter::load(const io::Checkpoint& checkpoint) {
  int saved = 0;
  while (checkpoint.has_folder(folder_of(saved))) ++saved;
  if (saved == 0) return false;
  for (int pass = 0; pass < std::ssize(shards_); ++pass) {
    const int shard = pass * world_.size() + world_.rank();
    const Floats momentum = shards_[pass].momentum.span();
    if (shard < saved) {
      parameters_.load(stream_, checkpoint, folder_of(shard), momentum);
      continue;
    }
    const Floats other = shards_[pass].next.span();
    stream_.zero(other);
    for (int old = 0; old < saved; ++old) {
      parameters_.load(stream_, checkpoint, folder_of(old), other);
      stream_.run(ops::Update{
          .weights = momentum, .gradient = other, .rate = -1.0F / static_cast<float>(saved)});
    }
  }
  return true;
}

}  // namespace lockstep
