#include "src/checkpoint/saver.h"

#include "io/digest.h"
#include "ops/base/trace.h"
#include "src/job/together.h"

namespace lockstep {
namespace {

void check_finite(const io::Checkpoint& checkpoint, Index step) {
  for (const io::NamedArray& array : checkpoint.arrays) {
    std::uint32_t largest = 0;
    for (const float value : array.in_memory())
      largest = std::max(largest, bits_of(value) & kMagnitudeMask);
    if (largest >= kInfinityBits)
      fail("training diverged: /{} is not finite after step {}, and was not saved. Lower --lr.",
           array.path, step);
  }
}

}  // namespace

std::string weights_digest(const StateDict& state, Stream& stream) {
  io::Digest digest;
  std::vector<float> values;
  for (const StateTensor& tensor : state) {
    if (!tensor.path.starts_with("model/")) continue;
    for_each_piece(tensor.part.size(), io::kArrayPiece, [&](Range piece) {
      values.resize(piece.size());
      stream.copy(slice(tensor.values, piece), Floats(values));
      stream.synchronize();
      digest.add(std::as_bytes(std::span(values)));
    });
  }
  return digest.hex();
}

void check_replicas(const Job& job, const std::vector<std::string>& digests, Index step) {
  std::vector<std::string> sorted = digests;
  std::ranges::sort(sorted);
  const auto is_usual = [&](const std::string& other) {
    return other == sorted[sorted.size() / 2];
  };
  const auto odd = std::ranges::find_if_not(digests, is_usual);
  if (odd == digests.end()) return;
  fail(
      "at step {} the weights on {} differ from those on {}, and were not saved. Suspect its "
      "hardware, and run lockstep selftest.",
      step, rank_name(job, static_cast<int>(odd - digests.begin())),
      rank_name(job, static_cast<int>(std::ranges::find_if(digests, is_usual) - digests.begin())));
}

// Gives the checkpoint an array in the snapshot for each tensor. Returns where each entry goes.
std::vector<Floats> Saver::lay_out(const StateDict& state, bool in_place,
                                   io::Checkpoint& checkpoint) {
  const auto stays = [&](const StateTensor& tensor) {
    return in_place && tensor.shard == StateTensor::kReplicated;
  };
  Index total = 0;
  for (const StateTensor& tensor : state) total += stays(tensor) ? 0 : tensor.part.size();
  Floats room = snapshot_.at_least(total, device_, stream_);
  Floats array;
  std::vector<Floats> targets;
  for (const StateTensor& tensor : state) {
    if (checkpoint.arrays.empty() || checkpoint.arrays.back().path != tensor.path) {
      array = stays(tensor) ? tensor.values : room.first(size_of(tensor.shape));
      if (!stays(tensor)) room = room.subspan(array.size());
      checkpoint.arrays.push_back({.path = tensor.path, .shape = tensor.shape, .borrowed = array});
    }
    targets.push_back(slice(array, tensor.part));
  }
  return targets;
}

void Saver::collect_shards(const StateDict& state, const std::vector<Floats>& targets) const {
  for (size_t i = 0; i < state.size(); ++i) {
    const int owner = std::max(0, state[i].shard) % job_.size();
    for_each_piece(owner == 0 ? 0 : state[i].part.size(), io::kArrayPiece, [&](Range piece) {
      std::vector<float> mine;
      if (job_.rank() == owner) mine = read_back(stream_, slice(state[i].values, piece));
      job_.send(std::as_writable_bytes(job_.is_leader() ? slice(targets[i], piece) : mine), owner,
                0);
    });
  }
}

void Saver::save(const StateDict& state, const SavedRun& run, io::Check before, io::Check after) {
  const TraceSpan span(device_.trace, Activity::kCheckpoint, "checkpoint");
  wait();  // The snapshot is about to be overwritten.
  saved_at_ = now();
  Index values = 0;
  for (const StateTensor& tensor : state) values += tensor.part.size();
  const bool in_place = device_.is_host() && values > kLargestCpuSnapshot;
  io::Checkpoint checkpoint;
  std::vector<Floats> targets;
  std::string digest;
  // The others take their digests while the leader copies. Its own waits for the writing thread.
  together(job_, [&] {
    if (!job_.is_leader()) return void(digest = weights_digest(state, stream_));
    targets = lay_out(state, in_place, checkpoint);
    for (size_t i = 0; i < state.size(); ++i) {
      if (!state[i].values.empty() && state[i].values.data() != targets[i].data())
        stream_.copy(state[i].values, targets[i]);
    }
    stream_.synchronize();
  });
  collect_shards(state, targets);
  std::vector<std::string> digests = job_.gather(digest);
  if (job_.is_leader())
    writing_ =
        std::async(std::launch::async, [this, checkpoint, digests, run, before = std::move(before),
                                        after = std::move(after)]() mutable {
          if (job_.size() > 1) digests[0] = checkpoint.weights_digest();
          check_replicas(job_, digests, run.state.step);
          check_finite(checkpoint, run.state.step);
          run.write_to(checkpoint);
          before();
          folder_->save(checkpoint, run.state.step, run.state.is_best());
          after();
          return seconds_since_save();
        });
  if (in_place) wait();
}

void Saver::join() {
  if (writing_.valid()) longest_save_ = std::max(longest_save_, writing_.get());
}

void Saver::wait() {
  by_leader(job_, [this] {
    join();
    folder_->lease().check();
  });
}

void Saver::check() {
  folder_->lease().check_cheaply();
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    join();
}

}  // namespace lockstep
