#include "src/train/replay.h"

#include <thread>

#include "io/json.h"
#include "io/output_guard.h"
#include "io/safetensors.h"
#include "src/checkpoint/open.h"
#include "src/convert/export.h"
#include "src/job/shared_errors.h"
#include "src/sync/host_weights.h"
#include "src/train/initial_model.h"
#include "src/train/site.h"

namespace lockstep {
namespace {

constexpr double kReplayPatience = 20;

// The rounds of a store, on top of its first weights.
class Replay {
 public:
  Replay(const Job& job, const ReplaySettings& settings)
      : job_(job), settings_(settings), run_(settings.store, kReplayPatience, signals_) {
    run_.open();
  }

  outer::StoredRun& run() { return run_; }
  const outer::RunDescription& description() const { return run_.description(); }
  std::string setting(const std::string& name) const {
    const auto found = description().settings.find(name);
    return found == description().settings.end() ? "" : found->second;
  }

  // `first` fills in the first weights of a tensor.
  void follow(const std::function<void(size_t tensor, Floats out)>& first) {
    const int threads = static_cast<int>(
        settings_.threads > 0 ? settings_.threads : std::thread::hardware_concurrency());
    layout_ = std::make_unique<outer::Layout>(description().tensors, description().rule, threads);
    auto exchange = std::make_unique<outer::StoreExchange>(*layout_, signals_, run_,
                                                           outer::StoreExchange::kOnlooker);
    const Index last = exchange->last_round();
    loop_ = std::make_unique<outer::Loop>(*layout_, signals_, std::move(exchange),
                                          std::span<const int>());
    for (size_t i = 0; i < description().tensors.size(); ++i) first(i, weights_of(i));
    check_first_weights();
    std::string ending;
    while (ending.empty()) ending = take_round(last);
    print_out("replayed {}, and every digest holds: {}\n", count_of(loop_->round(), "round"),
              ending);
  }

  Floats weights_of(size_t tensor) const {
    return slice(loop_->weights(), layout_->range_of(tensor));
  }

 private:
  void check_first_weights() const {
    const std::vector<std::string> digests = outer::digests_of_tensors(*layout_, loop_->weights());
    for (size_t i = 0; i < digests.size(); ++i) {
      if (digests[i] != description().first_digests[i])
        refuse("the first weights of {} are not those that the run began with.{}",
               printable(description().tensors[i].name),
               settings_.init.empty() ? "" : " Give --init the file that the sites started from.");
    }
  }

  // Returns why no round follows, if that is so. `last` is 0 while the run goes on.
  std::string take_round(Index last) {
    loop_->start();
    try {
      while (!loop_->wait(1)) {
        for (const std::string& text : signals_.take_notes()) note(job_, text);
      }
    } catch (const outer::SitesAbsent& absent) {
      if (last > 0)
        fail("the run has ended with round {}, but the store is not whole: {}", last,
             absent.what());
      return fmt::format("the run is not finished: {}", absent.what());
    }
    if (loop_->take_records().back().ends_run()) return "the run is finished.";
    return loop_->round() == settings_.rounds ? "the rest was not asked for." : "";
  }

  const Job& job_;
  const ReplaySettings& settings_;
  outer::Signals signals_;
  outer::StoredRun run_;
  std::unique_ptr<outer::Layout> layout_;
  std::unique_ptr<outer::Loop> loop_;
};

bool names_safetensors(const io::Path& path) { return path.extension() == ".safetensors"; }

io::Checkpoint initial_weights(const Job& job, const Replay& replay, const ReplaySettings& settings,
                               const SavedModel& saved, const Model& model) {
  const std::string digest = replay.setting(kStoredInit);
  if (digest.empty() != settings.init.empty())
    refuse("{}", digest.empty()
                     ? "the run began from its seed, so it takes no --init."
                     : "the run began from a checkpoint, which the store does not hold. Give it as "
                       "--init.");
  if (digest.empty()) return {};
  io::Checkpoint initial = open_checkpoint(settings.init, io::ReadMode::kModel);
  if (initial.weights_digest() != digest)
    refuse("--init: the run began from weights with the digest {}, and {} has {}.",
           printable(digest), initial.name, initial.weights_digest());
  Notes notes;
  select_initial_weights(
      initial, {.replace_last = saved.setting("replace-last") == "true", .lora = saved.adapters()},
      model, notes);
  for (const std::string& text : notes) note(job, text);
  return initial;
}

void replay_trainer(const Job& job, Replay& replay, const ReplaySettings& settings) {
  const std::string name = replay.run().store().path_of(kStoredModel);
  const std::optional<outer::Record> record = replay.run().read(kStoredModel);
  if (!record) refuse("{} is missing. The first site writes it when it starts.", name);
  io::Checkpoint result{.kind = "weights", .name = name};
  io::blaming(name, [&] {
    if (record->at("format") != io::kNewestFormat) refuse("it is from a newer Lockstep.");
    record->at("texts").get_to(result.texts);
  });
  const SavedModel saved = SavedModel::read_from(result);
  const Model model = saved.model();
  const io::Checkpoint initial = initial_weights(job, replay, settings, saved, model);
  const Key key = key_for(replay.description().rule.seed, Purpose::kWeights);
  for (Index number = 0; const Parameter* parameter : model.parameters().all())
    result.arrays.push_back(first_values_of(*parameter, initial, key.with(number++)));
  std::vector<io::NamedArray*> trained;
  for (const outer::TensorInfo& tensor : replay.description().tensors) {
    const auto array =
        std::ranges::find(result.arrays, "model/" + tensor.name, &io::NamedArray::path);
    if (array == result.arrays.end() || array->shape != tensor.shape)
      refuse("{} does not have the run's tensor {}.", name, printable(tensor.name));
    trained.push_back(&*array);
  }
  replay.follow([&](size_t tensor, Floats out) { trained[tensor]->read(0, out); });
  for (size_t i = 0; i < trained.size(); ++i) {
    *trained[i] = {.path = trained[i]->path,
                   .shape = trained[i]->shape,
                   .source = [values = replay.weights_of(i)](Index first, Floats out) {
                     std::ranges::copy(values.subspan(first, out.size()), out.begin());
                   }};
  }
  names_safetensors(settings.out) ? export_safetensors(result, "", settings.out)
                                  : io::write_checkpoint(settings.out, result);
  print_out("weights_digest {}\n", result.weights_digest());
}

// A file may have a tied tensor under any of its names, which the run lists as "NAME is tied to".
std::vector<std::string> names_of(const Replay& replay, const std::string& tensor) {
  std::vector<std::string> names{tensor};
  constexpr std::string_view kTied = " is tied to";
  for (const auto& [key, value] : replay.description().settings) {
    if (key.ends_with(kTied) && value == tensor)
      names.push_back(key.substr(0, key.size() - kTied.size()));
  }
  return names;
}

// The result has the file's other tensors too, so that the model can load it whole.
void replay_library(Replay& replay, const ReplaySettings& settings) {
  if (settings.init.empty() || !names_safetensors(settings.out))
    refuse(
        "this run is not of Lockstep's own trainer. Give its model's first weights as --init "
        "FILE.safetensors, and --out FILE.safetensors.");
  const io::Safetensors initial(settings.init);
  const std::vector<outer::TensorInfo>& tensors = replay.description().tensors;
  std::vector<std::string> sources;
  std::map<std::string, io::TensorToWrite> written;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto values = [&replay, i] {
      const Floats own = replay.weights_of(i);
      return std::vector<float>(own.begin(), own.end());
    };
    sources.emplace_back();
    for (const std::string& name : names_of(replay, tensors[i].name)) {
      written[name] = {name, "F32", tensors[i].shape, values};
      const auto entry = initial.entries().find(name);
      if (entry != initial.entries().end() && entry->second.shape == tensors[i].shape)
        sources.back() = name;
    }
    if (sources.back().empty())
      refuse("--init: {} has no tensor {} of the shape {}.", settings.init.string(),
             printable(tensors[i].name), format_shape(tensors[i].shape));
  }
  for (const auto& entry : initial.entries()) {
    const std::string& type = entry.second.type;
    if (type == "F32" || type == "F16" || type == "BF16")
      written.try_emplace(entry.first,
                          io::TensorToWrite{entry.first, type, entry.second.shape,
                                            [&] { return initial.read(entry.first); }});
  }
  replay.follow([&](size_t tensor, Floats out) {
    std::ranges::copy(initial.read(sources[tensor]), out.begin());
  });
  std::vector<io::TensorToWrite> list;
  list.reserve(written.size());
  for (const auto& entry : written) list.push_back(entry.second);
  io::write_safetensors(settings.out, list);
}

}  // namespace

void replay(const Job& job, const ReplaySettings& settings) {
  const auto is_replay = [](const io::Path& path) {
    return io::checkpoint_kind(path) == "weights" &&
           !json_in(open_checkpoint(path, io::ReadMode::kIndex), "settings")
                .value("sites", "")
                .empty();
  };
  io::check_output("--out", settings.out,
                   names_safetensors(settings.out)
                       ? io::OutputKind{"a file that Lockstep wrote", io::is_our_safetensors}
                       : io::OutputKind{"an earlier replay", is_replay},
                   {settings.init});
  Replay replay(job, settings);
  replay.setting("--model").empty() ? replay_library(replay, settings)
                                    : replay_trainer(job, replay, settings);
}

}  // namespace lockstep
