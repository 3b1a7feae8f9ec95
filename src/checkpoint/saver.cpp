#include "src/checkpoint/saver.h"

#include "ops/base/trace.h"
#include "src/checkpoint/open.h"
#include "src/job/shared_errors.h"

namespace lockstep {

io::NamedArray array_on_device(const StateTensor& tensor, Stream& stream) {
  return {.path = tensor.path,
          .shape = tensor.shape,
          .source = [&stream, values = tensor.values](Index first, Floats out) {
            stream.copy(values.subspan(first, out.size()), out);
            stream.synchronize();
          }};
}

bool are_finite(ConstFloats values) {
  std::uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, bits_of(value) & kMagnitudeMask);
  return largest < kInfinityBits;
}

std::string replica_digest(const StateDict& state, Stream& stream) {
  io::Checkpoint weights;
  for (const StateTensor& tensor : state) {
    if (tensor.narrow.empty()) weights.arrays.push_back(array_on_device(tensor, stream));
  }
  return weights.weights_digest();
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

io::NamedArray Saver::array_in_place(const StateTensor& tensor) const {
  if (tensor.narrow.empty()) return array_on_device(tensor, stream_);
  const io::NamedArray* original = options_.frozen.find(tensor.path);
  if (original == nullptr) fail("/{} is frozen, and its source is not known.", tensor.path);
  return *original;
}

std::string Saver::weights_digest(const StateDict& state) const {
  io::Checkpoint weights;
  for (const StateTensor& tensor : state) weights.arrays.push_back(array_in_place(tensor));
  return weights.weights_digest();
}

// Gives the checkpoint an array for each tensor. Returns where in the snapshot each entry goes, if
// anywhere.
std::vector<Floats> Saver::lay_out(const StateDict& state, io::Checkpoint& checkpoint) {
  const auto stays = [&](const StateTensor& tensor) {
    return !tensor.narrow.empty() ||
           (!options_.takes_snapshot && tensor.shard == StateTensor::kAll);
  };
  Index total = 0;
  for (const StateTensor& tensor : state) total += stays(tensor) ? 0 : tensor.range.size();
  Floats left = snapshot_.at_least(total, device_, stream_);
  Floats array;
  std::vector<Floats> targets;
  for (const StateTensor& tensor : state) {
    if (stays(tensor)) {
      checkpoint.arrays.push_back(array_in_place(tensor));
    } else if (checkpoint.arrays.empty() || checkpoint.arrays.back().path != tensor.path) {
      array = left.first(size_of(tensor.shape));
      left = left.subspan(array.size());
      checkpoint.arrays.push_back(
          {.path = tensor.path, .shape = tensor.shape, .source = [array](Index first, Floats out) {
             std::ranges::copy(array.subspan(first, out.size()), out.begin());
           }});
    }
    targets.push_back(stays(tensor) ? Floats() : slice(array, tensor.range));
  }
  return targets;
}

void Saver::collect_shards(const StateDict& state, const std::vector<Floats>& targets) const {
  for (size_t i = 0; i < state.size(); ++i) {
    const int owner = std::max(0, state[i].shard) % job_.size();
    for_each_piece(owner == 0 ? 0 : state[i].range.size(), io::kArrayPiece, [&](Range piece) {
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
  io::Checkpoint checkpoint;
  std::vector<Floats> targets;
  std::string digest;
  // The others take their digests while the leader copies. Its own waits for the writing thread.
  run_and_share_errors(job_, [&] {
    if (!job_.is_leader()) return void(digest = replica_digest(state, stream_));
    targets = lay_out(state, checkpoint);
    for (size_t i = 0; i < state.size(); ++i) {
      if (!targets[i].empty() && !state[i].values.empty())
        stream_.copy(state[i].values, targets[i]);
    }
    stream_.synchronize();
  });
  collect_shards(state, targets);
  std::vector<std::string> digests = job_.all_gather(digest);
  if (job_.is_leader())
    writing_ = std::async(options_.takes_snapshot ? std::launch::async : std::launch::deferred,
                          [this, checkpoint, digests, run, before = std::move(before),
                           after = std::move(after)]() mutable {
                            if (job_.size() > 1) digests[0] = digest_of_unfrozen(checkpoint);
                            check_replicas(job_, digests, run.state.step);
                            before();
                            write(std::move(checkpoint), run);
                            after();
                            return seconds_since_save();
                          });
  if (!options_.takes_snapshot) wait();
}

std::string Saver::digest_of_unfrozen(io::Checkpoint checkpoint) const {
  std::erase_if(checkpoint.arrays, [&](const io::NamedArray& array) {
    return options_.frozen.find(array.path) != nullptr;
  });
  return checkpoint.weights_digest();
}

void Saver::write(io::Checkpoint checkpoint, const SavedRun& run) {
  for (io::NamedArray& array : checkpoint.arrays) {
    array.source = [&run, unchecked = array](Index first, Floats out) {
      unchecked.read(first, out);
      if (!are_finite(out))
        fail("training diverged: /{} is not finite after step {}, and was not saved. Lower --lr.",
             unchecked.path, run.state.step);
    };
  }
  run.write_to(checkpoint);
  folder_->save(checkpoint, run.state.step, run.state.is_best());
  if (options_.frozen.arrays.empty()) return;
  // From now on the run's own file serves, so the one that it started from may go.
  const io::Checkpoint newest = open_checkpoint(*folder_ / "latest.h5", io::ReadMode::kUnverified);
  for (io::NamedArray& array : options_.frozen.arrays) array = *newest.find(array.path);
}

void Saver::join() {
  if (writing_.valid()) longest_save_ = std::max(longest_save_, writing_.get());
}

void Saver::wait() {
  run_on_leader(job_, [this] {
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
