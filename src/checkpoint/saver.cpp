#include "src/checkpoint/saver.h"

#include "ops/base/trace.h"
#include "src/checkpoint/open.h"
#include "src/checkpoint/replica_check.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

constexpr const char* kFrozenStem = "parts/frozen";

std::string worker_stem(Index step, int worker) {
  return fmt::format("workers/step-{}-worker-{}", step, worker);
}

io::Part part_named(const std::string& stem, const std::string& digest) {
  return {fmt::format("{}-{:.16}.h5", stem, digest), digest};
}

Index stored_bytes(std::span<const io::NamedArray> arrays) {
  Index bytes = 0;
  for (const io::NamedArray& array : arrays) bytes += array.size() * element_bytes(array.type);
  return bytes;
}

bool are_finite(ConstFloats values) {
  std::uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, bits_of(value) & kMagnitudeMask);
  return largest < kInfinityBits;
}

}  // namespace

Saver::Saver(const Job& job, RunFolder* folder, const PartStore& parts, Device& device,
             Stream& stream, SaveOptions options)
    : job_(job),
      folder_(folder),
      parts_(parts),
      device_(device),
      stream_(stream),
      options_(std::move(options)),
      transport_(job.make_transport()) {}

void Saver::save(const StateDict& state, const std::vector<WorkerState>& workers,
                 const SavedRun& run, io::Check before, io::Check after) {
  const TraceSpan span(device_.trace, Activity::kCheckpoint, "checkpoint");
  wait();  // The snapshot is about to be overwritten.
  saved_at_ = now();
  const Index step = run.state.step;
  const StateDict shared = state_of_worker(state, StateTensor::kAll);
  check_replicas(job_, shared, stream_, step);
  std::vector<File> files = job_.is_leader() ? shared_files(shared, step) : std::vector<File>();
  for (const auto& [ranks, position] : workers) {
    if (!ranks.group.is_leader() || !position.has_weights) continue;
    cut_into_parts(arrays_of(state_of_worker(state, ranks.number)), worker_stem(step, ranks.number),
                   ranks.number, files);
    put_position(files.back().contents, position);
  }
  const std::vector<size_t> counts = job_.all_gather(job_.is_leader() ? 0 : files.size());
  if (job_.is_leader()) {
    others_receipts_.resize(std::accumulate(counts.begin(), counts.end(), size_t{0}));
    std::span left(others_receipts_);
    for (int rank = 1; rank < job_.size(); left = left.subspan(counts[rank++]))
      transport_->post(0, {},
                       std::array{Message{rank, std::as_writable_bytes(left.first(counts[rank]))}});
  } else {  // The leader is about to ask for each piece of what shards own.
    StateDict of_shards = shared;
    std::erase_if(of_shards,
                  [](const StateTensor& tensor) { return tensor.shard == StateTensor::kAll; });
    std::vector<float> values;
    for (const io::NamedArray& array : arrays_of(of_shards)) {
      array.for_each_stored_piece([&](Range piece) {
        values.resize(piece.size());
        array.read(piece.begin, values);
      });
    }
  }
  if (files.empty()) return;
  job_.while_busy(
      [&] { options_.takes_snapshot ? take_snapshot(files) : write_arrays(files, step); });

  std::vector<std::string> paths;
  for (const io::NamedArray& array :
       job_.is_leader() ? arrays_of(shared) : std::vector<io::NamedArray>())
    paths.push_back(array.path);
  writing_ = std::async(std::launch::async, [this, files = std::move(files), paths, run, step,
                                             arrived = arrival_.emplace().get_future(),
                                             before = std::move(before),
                                             after = std::move(after)]() mutable {
    std::vector<File> own = std::move(files);  // If this fails, their temporary files go at once.
    if (options_.takes_snapshot) write_arrays(own, step);
    own_receipts_.clear();
    if (job_.is_leader()) {
      commit(own, paths, run, std::move(arrived), before);
      after();
    } else {
      for (File& file : own) commit_part(file);
    }
    return seconds_since_save();
  });
  have_receipts_arrived();
}

// One for each tensor. It is read when its values are asked for.
std::vector<io::NamedArray> Saver::arrays_of(const StateDict& state) const {
  std::vector<io::NamedArray> arrays;
  for (auto first = state.begin(), last = first; first != state.end(); first = last) {
    last = std::find_if(first, state.end(),
                        [&](const StateTensor& next) { return next.path != first->path; });
    if (first->shard != StateTensor::kAll) {
      arrays.push_back({.path = first->path,
                        .shape = first->shape,
                        .source = [this, ranges = StateDict(first, last)](Index from, Floats out) {
                          read_from_shards(ranges, from, out);
                        }});
    } else if (!first->is_frozen) {
      arrays.push_back(array_on_device(*first, stream_));
    } else if (const io::NamedArray* original = options_.frozen.find(first->path)) {
      arrays.push_back(*original);
    } else {
      fail("/{} is frozen, and its source is not known.", first->path);
    }
  }
  return arrays;
}

// All ranks call it alike, and the leader gets the values.
void Saver::read_from_shards(const StateDict& ranges, Index first, Floats out) const {
  for (const StateTensor& tensor : ranges) {
    const Range common{std::max(first, tensor.range.begin),
                       std::min(first + std::ssize(out), tensor.range.end)};
    if (common.end <= common.begin) continue;
    const int owner = tensor.shard % job_.size();
    const Floats target = out.subspan(common.begin - first, common.size());
    if (job_.rank() == owner)
      array_on_device(tensor, stream_).read(common.begin - tensor.range.begin, target);
    job_.send(std::as_writable_bytes(target), owner, 0);
  }
}

void Saver::cut_into_parts(const std::vector<io::NamedArray>& arrays, const std::string& stem,
                           int worker, std::vector<File>& files) const {
  Index filled = options_.part_bytes;
  for (const io::NamedArray& array : arrays) {
    const Index bytes = std::max<Index>(1, stored_bytes({&array, 1}));
    filled += bytes;
    if (filled > options_.part_bytes) {
      files.push_back({stem, {.kind = worker == StateTensor::kAll ? "part" : "worker"}, worker});
      filled = bytes;
    }
    files.back().contents.arrays.push_back(array);
  }
}

// The checkpoint comes first. It keeps the weights if it can, so that it serves alone as a model.
std::vector<Saver::File> Saver::shared_files(const StateDict& shared, Index step) const {
  std::vector<io::NamedArray> arrays = arrays_of(shared);
  const auto weights_end = std::ranges::find_if(
      arrays, [](const io::NamedArray& array) { return !array.path.starts_with("model/"); });
  const auto kept_end = stored_bytes(arrays) <= options_.part_bytes ? arrays.end()
                        : stored_bytes({arrays.begin(), weights_end}) <= options_.part_bytes
                            ? weights_end
                            : arrays.begin();
  std::vector<File> files;
  files.push_back({numbered_name(step), {.arrays = {arrays.begin(), kept_end}}});
  std::vector<io::NamedArray> frozen;
  std::vector<io::NamedArray> changing;
  for (const io::NamedArray& array : std::span(kept_end, arrays.end())) {
    const io::NamedArray* saved = options_.frozen.find(array.path);
    if (saved == nullptr) {
      changing.push_back(array);
    } else if (!saved->part.file.starts_with(kFrozenStem) || !exists(*folder_ / saved->part.file)) {
      frozen.push_back(array);
    }
  }
  cut_into_parts(frozen, kFrozenStem, StateTensor::kAll, files);
  cut_into_parts(changing, fmt::format("parts/step-{}", step), StateTensor::kAll, files);
  return files;
}

void Saver::take_snapshot(std::vector<File>& files) {
  std::vector<io::NamedArray*> copied;
  Index total = 0;
  for (File& file : files) {
    for (io::NamedArray& array : file.contents.arrays) {
      if (file.worker == StateTensor::kAll && options_.frozen.find(array.path) != nullptr) continue;
      total += copied.emplace_back(&array)->size();
    }
  }
  Floats left = snapshot_.at_least(total, device_, stream_);
  for (io::NamedArray* array : copied) {
    const Floats copy = left.first(array->size());
    left = left.subspan(copy.size());
    array->for_each_stored_piece(
        [&](Range piece) { array->read(piece.begin, slice(copy, piece)); });
    array->source = [copy](Index first, Floats out) {
      std::ranges::copy(copy.subspan(first, out.size()), out.begin());
    };
  }
}

void Saver::write_arrays(std::span<File> files, Index step) const {
  for (int number = 0; File & file : files) {
    const bool is_part = file.contents.kind != "training";
    const io::Path path =
        parts_.folder() / (is_part ? fmt::format("{}-{}.h5", file.stem, number++) : file.stem);
    if (folder_ != nullptr) folder_->lease().check();
    io::make_folder(path.parent_path());
    file.writer = std::make_unique<io::CheckpointWriter>(path, file.contents.kind);
    for (const io::NamedArray& array : file.contents.arrays) {
      io::NamedArray checked = array;
      checked.source = [&](Index first, Floats out) {
        array.read(first, out);
        if (!are_finite(out))
          fail(
              "training diverged: /{}{} is not finite after step {}, and was not saved. Lower "
              "--lr.",
              array.path,
              file.worker == StateTensor::kAll ? "" : fmt::format(" of worker {}", file.worker),
              step);
      };
      file.writer->add(checked);
    }
  }
}

io::Part Saver::commit_part(File& file) {
  file.writer->add_texts(file.contents.texts);
  io::Part part = part_named(file.stem, file.writer->digest());
  file.writer->add_texts({{"digest", part.digest}});
  file.writer->commit(parts_.folder() / part.file,
                      folder_ != nullptr ? folder_->holds_lease() : io::Check());
  if (file.worker != StateTensor::kAll) {
    Receipt& receipt = own_receipts_.emplace_back(Receipt{file.worker});
    part.digest.copy(receipt.digest.data(), receipt.digest.size());
  }
  return part;
}

// `paths` has those of all the checkpoint's arrays, in their order.
void Saver::commit(std::vector<File>& files, const std::vector<std::string>& paths, SavedRun run,
                   std::future<void> arrived, const io::Check& before) {
  std::map<std::string, io::Part> part_of;
  for (const io::NamedArray& array : options_.frozen.arrays) part_of[array.path] = array.part;
  for (File& file : std::span(files).subspan(1)) {
    const io::Part part = commit_part(file);
    for (const io::NamedArray& array : file.contents.arrays) {
      if (file.worker == StateTensor::kAll) part_of[array.path] = part;
    }
  }
  File& main = files.front();
  FileNames listed;
  for (const std::string& path : std::span(paths).subspan(main.contents.arrays.size())) {
    main.writer->add_link(path, part_of.at(path));
    listed.insert(part_of.at(path).file);
  }
  arrived.get();
  std::ranges::copy(others_receipts_, std::back_inserter(own_receipts_));
  std::ranges::stable_sort(own_receipts_, {}, &Receipt::worker);
  run.worker_parts.clear();
  for (const auto& [worker, digest] : own_receipts_) {
    run.worker_parts.push_back(
        {part_named(worker_stem(run.state.step, worker), {digest.begin(), digest.end()}), worker});
    listed.insert(run.worker_parts.back().file);
  }
  run.write_to(main.contents);
  main.writer->add_texts(main.contents.texts);
  before();
  folder_->commit(*main.writer, run.state, listed);
  unused_parts_ = folder_->take_unused_parts();
  std::error_code ignored;  // A file too many harms nothing.
  for (const std::string& part : unused_parts_) remove(*folder_ / part, ignored);
  if (options_.frozen.arrays.empty()) return;
  // From now on the run's own files serve, so the one that it started from may go.
  const io::Checkpoint newest = open_checkpoint(*folder_ / kLatest, io::ReadMode::kUnverified);
  for (io::NamedArray& array : options_.frozen.arrays) array = *newest.find(array.path);
}

bool Saver::have_receipts_arrived() {
  if (!transport_->complete(0)) return false;
  if (arrival_) arrival_->set_value();
  arrival_.reset();
  return true;
}

void Saver::join() {
  if (!writing_.valid()) return;
  longest_save_ = std::max(longest_save_, writing_.get());
  if (!job_.is_leader())
    transport_->post(0, std::array{Message{0, std::as_writable_bytes(std::span(own_receipts_))}},
                     {});
}

void Saver::wait() {
  if (!job_.is_leader()) job_.while_busy([this] { join(); });
  for (Watchdog watchdog(job_.timeout()); !have_receipts_arrived();)
    watchdog.idle([] { return "the workers' parts"; });
  run_on_leader(job_, [this] {
    join();
    folder_->lease().check();
  });
  parts_.remove(std::exchange(unused_parts_, {}));
}

void Saver::poll() {
  if (folder_ != nullptr) folder_->lease().check_cheaply();
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    join();
  have_receipts_arrived();
}

std::string Saver::weights_digest(const StateDict& state) const {
  return io::Checkpoint{.arrays = arrays_of(state)}.weights_digest();
}

}  // namespace lockstep
