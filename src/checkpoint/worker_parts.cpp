#include "src/checkpoint/worker_parts.h"

#include <charconv>

#include "io/digest.h"
#include "src/checkpoint/open.h"
#include "src/checkpoint/restore.h"
#include "src/checkpoint/saved_json.h"
#include "src/checkpoint/saver.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

constexpr const char* kPartsFolder = "workers";
constexpr std::string_view kPartPrefix = "step-";

Json position_json(const WorkerPosition& position) {
  return {{"updates", position.updates},
          {"skipped", position.skipped},
          {"skipped_in_a_row", position.skipped_in_a_row},
          {"loss_scale_exponent", position.loss_scale.exponent},
          {"loss_scale_calm_steps", position.loss_scale.calm_steps},
          {"merges_at", position.merges_at}};
}

WorkerPosition position_in(const Json& json) {
  const auto count = [&](const char* name) { return count_in(json.at(name), 0); };
  return {{count("updates"),
           count("skipped"),
           count("skipped_in_a_row"),
           {count_in(json.at("loss_scale_exponent"), 0, LossScale::kLargestExponent),
            count("loss_scale_calm_steps")}},
          count("merges_at"),
          true};
}

std::string write_part(const WorkerState& state, const StateDict& all, Stream& stream,
                       const io::Path& folder, Index step) {
  io::Checkpoint part{.kind = std::string(kWorkerKind)};
  put_json(part, "position", position_json(state.position));
  io::Digest digest;
  digest.add(part.texts["position"]);
  std::vector<float> values;
  for (const StateTensor& tensor : state_of_worker(all, state.ranks.number)) {
    const io::NamedArray& array = part.arrays.emplace_back(array_on_device(tensor, stream));
    for_each_piece(array.size(), io::kArrayPiece, [&](Range piece) {
      values.resize(piece.size());
      array.read(piece.begin, values);
      if (!are_finite(values))
        fail(
            "training diverged: /{} of worker {} is not finite after step {}, and was not saved. "
            "Lower --lr.",
            tensor.path, state.ranks.number, step);
      digest.add(std::as_bytes(std::span(values)));
    });
  }
  part.texts["digest"] = digest.hex();
  std::error_code ignored;  // The write says what is wrong.
  create_directories(folder / kPartsFolder, ignored);
  io::write_checkpoint(folder / part_name(step, state.ranks.number, digest.hex()), part);
  return digest.hex();
}

// Returns why the part cannot be had, or nothing.
std::string open_part(const WorkerState& state, const std::vector<io::Path>& folders, Index step,
                      const std::vector<std::string>& digests, io::Checkpoint& part) {
  if (state.ranks.number >= std::ssize(digests)) return "the checkpoint lists no part for it.";
  const io::Path name = part_name(step, state.ranks.number, digests[state.ranks.number]);
  const auto folder =
      std::ranges::find_if(folders, [&](const io::Path& one) { return exists(one / name); });
  try {
    part = open_checkpoint((folder == folders.end() ? folders.front() : *folder) / name);
    if (part.texts["digest"] != digests[state.ranks.number])
      refuse("{} is not the part that the checkpoint lists.", part.name);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

io::Path part_name(Index step, int worker, const std::string& digest) {
  return io::Path(kPartsFolder) /
         fmt::format("{}{}-worker-{}-{:.8}.h5", kPartPrefix, step, worker, digest);
}

std::vector<std::string> save_parts(const Job& job, const std::vector<WorkerState>& states,
                                    int workers, const StateDict& all, Stream& stream,
                                    const io::Path& folder, Index step) {
  if (states.empty() || !states.front().position.has_weights) return {};
  Json mine = Json::array();
  run_and_share_errors(job, [&] {
    for (const WorkerState& state : states) {
      if (state.ranks.group.is_leader())
        mine.push_back({state.ranks.number, write_part(state, all, stream, folder, step)});
    }
  });
  std::vector<std::string> digests(workers);
  for (const std::string& theirs : job.all_gather(mine.dump())) {
    for (const Json& entry : Json::parse(theirs)) digests.at(entry[0]) = entry[1];
  }
  return digests;
}

void remove_old_parts(const io::Path& folder, Index step, const std::vector<Index>& kept) {
  std::error_code ignored;  // A file too many harms nothing, and other ranks remove the same.
  for (const auto& entry : std::filesystem::directory_iterator(folder / kPartsFolder, ignored)) {
    const std::string file = entry.path().filename();
    const bool is_leftover = file.starts_with('.') && file.ends_with(".tmp");  // Of a kill.
    const std::string_view name = std::string_view(file).substr(is_leftover ? 1 : 0);
    Index own_step = step;
    if (name.starts_with(kPartPrefix))
      std::from_chars(&name[kPartPrefix.size()], name.data() + name.size(), own_step);
    if (own_step < step && (is_leftover || (std::ranges::count(kept, own_step) == 0 &&
                                            io::checkpoint_kind(entry.path()) == kWorkerKind)))
      remove(entry.path(), ignored);
  }
}

std::vector<std::string> load_parts(const Job& job, const std::vector<WorkerState>& states,
                                    int workers, const std::function<StateDict()>& list,
                                    Stream& stream, const std::vector<io::Path>& folders,
                                    Index step, const std::vector<std::string>& digests) {
  if (states.empty() || step == 0) return {};
  std::string complaint;
  Index missing = 0;
  for (const WorkerState& state : states) {
    io::Checkpoint part;
    std::string why;
    if (state.ranks.group.is_leader())
      job.while_busy([&] { why = open_part(state, folders, step, digests, part); });
    state.ranks.group.broadcast(why);
    if (why.empty()) {
      share_checkpoint(state.ranks.group, part);
      state.position = position_in(json_in(part, "position"));
      restore(state.ranks.group, part, state_of_worker(list(), state.ranks.number), stream);
    } else if (state.ranks.group.is_leader() && missing++ == 0) {
      complaint = fmt::format("For worker {} on {}, {}", state.ranks.number,
                              rank_name(job, job.rank()), why);
    }
  }
  const std::vector<Index> counts = job.all_gather(missing);
  for (const std::string& first : job.all_gather(complaint)) {
    if (first.empty()) continue;
    return {
        fmt::format("{} of {} must start from the shared weights, so the bits will differ from "
                    "those of an unbroken run. {}",
                    std::accumulate(counts.begin(), counts.end(), Index{0}),
                    count_of(workers, "worker"), first)};
  }
  return {};
}

}  // namespace lockstep
