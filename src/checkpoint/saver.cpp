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
      transport_(job.make_transport()),
      slices_transport_(job.make_transport()) {}

void Saver::save(const StateDict& state, const std::vector<WorkerState>& workers,
                 const SavedRun& run, io::Check before, io::Check after) {
  const TraceSpan span(device_.trace, Activity::kCheckpoint, "checkpoint");
  wait();  // The snapshot is about to be overwritten.
  saved_at_ = now();
  const Index step = run.state.step;
  const StateDict shared = state_of_worker(state, StateTensor::kAll);
  check_replicas(job_, shared, stream_, step);
  SliceExchange exchange(job_, *slices_transport_, stream_);
  std::vector<File> all = shared_files(shared, step);
  for (File& file : all) connect(file.contents, file.rank, shared, exchange);
  for (const auto& [ranks, position] : workers) {
    if (!position.has_weights) continue;
    const StateDict own = state_of_worker(state, ranks.number);
    const size_t first = all.size();
    // A group of one rank does not know that rank's place in the job.
    const int writer = ranks.group.is_leader() ? job_.rank() : ranks.group.members()[0];
    cut_into_parts(arrays_of(own),
                   {worker_stem(step, ranks.number), {.kind = "worker"}, ranks.number, writer},
                   all);
    for (File& file : std::span(all).subspan(first))
      connect(file.contents, file.rank, own, exchange);
    put_position(all.back().contents, position);
  }
  std::vector<File> files;
  std::vector<File> of_others;
  for (File& file : all) (file.rank == job_.rank() ? files : of_others).push_back(std::move(file));
  const std::vector<size_t> counts = job_.all_gather(job_.is_leader() ? 0 : files.size());
  if (job_.is_leader()) {
    others_receipts_.resize(std::accumulate(counts.begin(), counts.end(), size_t{0}));
    std::span left(others_receipts_);
    for (int rank = 1; rank < job_.size(); left = left.subspan(counts[rank++]))
      transport_->post(0, {},
                       std::array{Message{rank, std::as_writable_bytes(left.first(counts[rank]))}});
  }
  job_.while_busy([&] {
    options_.takes_snapshot ? take_snapshot(files) : write_arrays(files, step);
    exchange.serve_the_rest();
  });
  if (files.empty()) return;

  std::vector<std::string> paths;
  for (const io::NamedArray& array :
       job_.is_leader() ? arrays_of(shared) : std::vector<io::NamedArray>())
    paths.push_back(array.path);
  writing_ = std::async(std::launch::async,
                        [this, files = std::move(files), of_others = std::move(of_others), paths,
                         run, step, arrived = arrival_.emplace().get_future(),
                         before = std::move(before), after = std::move(after)]() mutable {
                          // If this fails, their temporary files go at once.
                          std::vector<File> own = std::move(files);
                          if (options_.takes_snapshot) write_arrays(own, step);
                          own_receipts_.clear();
                          if (job_.is_leader()) {
                            commit(own, of_others, paths, run, std::move(arrived), before);
                            after();
                          } else {
                            for (File& file : own) commit_part(file);
                          }
                          return seconds_since_save();
                        });
  have_receipts_arrived();
}

// One for each tensor. It is read when its values are asked for, if need be after `connect`.
std::vector<io::NamedArray> Saver::arrays_of(const StateDict& state) const {
  std::vector<io::NamedArray> arrays;
  for (auto first = state.begin(), last = first; first != state.end(); first = last) {
    last = std::find_if(first, state.end(),
                        [&](const StateTensor& next) { return next.path != first->path; });
    if (first->shard != StateTensor::kAll || !first->slices.empty()) {
      arrays.push_back({.path = first->path, .shape = first->shape});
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

// Gives a source to the arrays that lie on several ranks, with the shards or in a partition.
void Saver::connect(io::Checkpoint& contents, int reader, const StateDict& state,
                    SliceExchange& exchange) const {
  const std::vector<int>& node_of = job_.topology().node_of;
  for (io::NamedArray& array : contents.arrays) {
    if (array.source || !array.values.empty()) continue;
    SliceExchange::Slices slices;
    for (auto entry = std::ranges::find(state, array.path, &StateTensor::path);
         entry != state.end() && entry->path == array.path; ++entry) {
      if (entry->shard != StateTensor::kAll)
        slices.push_back({entry->range, entry->shard % job_.size(), entry->values});
      if (node_of[reader] == node_of[job_.rank()])
        slices.insert(slices.end(), entry->slices.begin(), entry->slices.end());
    }
    if (!slices.empty()) exchange.add(array, std::move(slices), reader);
  }
}

void Saver::cut_into_parts(const std::vector<io::NamedArray>& arrays, const File& like,
                           std::vector<File>& files) const {
  Index filled = options_.part_bytes;
  for (const io::NamedArray& array : arrays) {
    const Index bytes = std::max<Index>(1, stored_bytes({&array, 1}));
    filled += bytes;
    if (filled > options_.part_bytes) {
      files.push_back({like.stem, like.contents, like.worker, like.rank});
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
  // Large frozen weights are written once for a run, and not into each checkpoint.
  const bool shares_frozen = stored_bytes(options_.frozen.arrays) > options_.part_bytes / 16;
  const auto kept_end = shares_frozen                                 ? arrays.begin()
                        : stored_bytes(arrays) <= options_.part_bytes ? arrays.end()
                        : stored_bytes({arrays.begin(), weights_end}) <= options_.part_bytes
                            ? weights_end
                            : arrays.begin();
  std::vector<File> files;
  files.push_back({numbered_name(step), {.arrays = {arrays.begin(), kept_end}}});
  std::vector<io::NamedArray> frozen;
  std::vector<std::vector<io::NamedArray>> changing(options_.writers.size());
  std::vector<Index> loads(changing.size());
  loads[0] = stored_bytes(files[0].contents.arrays);
  for (const io::NamedArray& array : std::span(kept_end, arrays.end())) {
    const io::NamedArray* saved = options_.frozen.find(array.path);
    if (saved == nullptr) {
      // Ranks of other nodes hold some of what shards own, and send that only to the leader.
      const bool is_leaders =
          std::ranges::find(shared, array.path, &StateTensor::path)->shard != StateTensor::kAll;
      const Index writer = is_leaders ? 0 : std::ranges::min_element(loads) - loads.begin();
      loads[writer] += stored_bytes({&array, 1});
      changing[writer].push_back(array);
    } else if (!saved->part.file.starts_with(kFrozenStem) || !exists(*folder_ / saved->part.file)) {
      frozen.push_back(array);
    }
  }
  cut_into_parts(frozen, {kFrozenStem, {.kind = "part"}}, files);
  for (size_t writer = 0; writer < changing.size(); ++writer)
    cut_into_parts(changing[writer],
                   {fmt::format("parts/step-{}", step),
                    {.kind = "part"},
                    StateTensor::kAll,
                    options_.writers[writer]},
                   files);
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
        parts_.folder() /
        (is_part ? fmt::format("{}-{}-{}.h5", file.stem, file.rank, number++) : file.stem);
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
  if (file.worker != StateTensor::kAll || !job_.is_leader()) {
    Receipt& receipt = own_receipts_.emplace_back(Receipt{file.worker});
    part.digest.copy(receipt.digest.data(), receipt.digest.size());
  }
  return part;
}

// `paths` has those of all the checkpoint's arrays, in their order.
void Saver::commit(std::vector<File>& files, const std::vector<File>& of_others,
                   const std::vector<std::string>& paths, SavedRun run, std::future<void> arrived,
                   const io::Check& before) {
  std::map<std::string, io::Part> part_of;
  for (const io::NamedArray& array : options_.frozen.arrays) part_of[array.path] = array.part;
  for (File& file : std::span(files).subspan(1)) {
    const io::Part part = commit_part(file);
    for (const io::NamedArray& array : file.contents.arrays) {
      if (file.worker == StateTensor::kAll) part_of[array.path] = part;
    }
  }
  arrived.get();
  auto described = of_others.begin();  // Their shared parts are in the order of their receipts.
  for (const Receipt& receipt : others_receipts_) {
    if (receipt.worker != StateTensor::kAll) {
      own_receipts_.push_back(receipt);
      continue;
    }
    const File& file = *described++;
    for (const io::NamedArray& array : file.contents.arrays)
      part_of[array.path] = part_named(file.stem, {receipt.digest.begin(), receipt.digest.end()});
  }
  File& main = files.front();
  FileNames listed;
  for (const std::string& path : std::span(paths).subspan(main.contents.arrays.size())) {
    main.writer->add_link(path, part_of.at(path));
    listed.insert(part_of.at(path).file);
  }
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
    watchdog.idle([] { return "other ranks' parts"; });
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
  io::Checkpoint weights{.arrays = arrays_of(state)};
  SliceExchange exchange(job_, *slices_transport_, stream_);
  connect(weights, 0, state, exchange);
  std::string digest;
  job_.while_busy([&] {
    if (job_.is_leader()) digest = weights.weights_digest();
    exchange.serve_the_rest();
  });
  return digest;
}

}  // namespace lockstep
