#include "src/train/setup.h"

#include "src/checkpoint/share.h"
#include "src/infer/evaluation.h"
#include "src/infer/library_plans.h"
#include "src/job/together.h"
#include "src/job/version.h"
#include "src/model/layer_table.h"
#include "src/train/carried_state.h"
#include "src/train/resume.h"

namespace lockstep {
namespace {

constexpr Index kMostScoredSequences = 16;

std::string describe_data(const TrainData& data, const TrainSettings& settings) {
  const Task& task = data.task;
  std::string text = fmt::format("data: {} to train on", count_of(data.train->size(), "sample"));
  if (data.valid) text += fmt::format(", {} to validate", with_commas(data.valid->size()));
  if (data.test) text += fmt::format(", {} to test", with_commas(data.test->size()));
  const std::string outputs = task.vocabulary
                                  ? fmt::format("a vocabulary of {} {}", with_commas(task.outputs),
                                                name_in(kTokenKinds, task.vocabulary->kind()))
                              : takes_classes(task.loss) ? with_commas(task.outputs) + " classes"
                                                         : count_of(task.outputs, "target");
  return fmt::format("{}; {}; batch {}{}", text, outputs, settings.batch,
                     task.streams ? ", as streams" : "");
}

std::vector<std::string> check_precision(Precision precision, const Device& device) {
  if (device.multiplies(working_type(precision))) return {};
  if (!device.is_host())
    refuse("--precision bf16 needs a newer GPU than {}. Use fp16.", device.model());
  return {
      fmt::format("{0} products are worked out in fp32 on this CPU, so --precision {0} saves "
                  "memory but no time.",
                  name_in(kPrecisions, precision))};
}

std::string describe_exchange(const ExchangePlan& plan, const Reducer& reducer) {
  if (!plan.exchanges()) return "gradients: one rank, so 0 bytes a step and no codec";
  const auto bytes = [&](Codec codec) {
    return format_bytes(static_cast<double>(reducer.bytes_per_step(codec)));
  };
  return fmt::format("gradients: {} in {}, by {} ({}) over {}\n  rank 0 sends {} a step{}",
                     name_in(kCodecs, plan.coded.codec), count_of(plan.shards(), "shard"),
                     name_in(kAlgorithms, plan.coded.algorithm), plan.reason, reducer.transport(),
                     bytes(plan.coded.codec),
                     plan.coded.codec == Codec::kFp32
                         ? ""
                         : fmt::format(", against {} in fp32", bytes(Codec::kFp32)));
}

}  // namespace

Setup::Setup(World& world, const cli::Flags& flags, TrainSettings& settings)
    : world_(world), settings_(settings) {
  hardware_ = open_hardware(world, settings.hardware);
  if (!settings.output.trace.empty()) {
    trace_ = std::make_unique<Trace>(*hardware_.device);
    trace_->times_ops = settings.output.traces_ops;
  }
  find_checkpoint();
  // A run that resumes needs the file no more, and only makes sure that it is not another.
  bool has_initial = !settings.init.empty() && (!saved_ || std::filesystem::exists(settings.init));
  world.broadcast(has_initial);
  if (has_initial) initial_ = read_shared_checkpoint(world, settings.init);
  std::unique_ptr<Model> model;
  together(world, [&] { model = std::make_unique<Model>(define_run(flags)); });
  std::map<std::string, std::string> digests;
  for (const auto& [flag, digest] : data_.digests) digests["the digest of --" + flag] = digest;
  digests["the size of --test"] = std::to_string(data_.test ? data_.test->size() : 0);
  check_same(world, digests);
  allocate(std::move(*model));
  adopt_library_plans();
  together(world, [&] { load_state(); });
  by_leader(world, [&] {
    if (checkpoint_) folder_->restore_links(checkpoint_->name, run_.position.is_best());
  });
  checkpoint_.reset();
  initial_.reset();
}

void Setup::add_notes(const std::vector<std::string>& notes) {
  notes_.insert(notes_.end(), notes.begin(), notes.end());
}

void Setup::find_checkpoint() {
  by_leader(world_, [&] {
    folder_ = std::make_unique<OutFolder>(settings_.output);
    const io::Path& trace = settings_.output.trace;
    if (!trace.empty() && (std::filesystem::is_directory(trace) ||
                           !io::can_write_in(std::filesystem::absolute(trace).parent_path()))) {
      refuse("--trace: cannot write {}.", trace.string());
    }
    checkpoint_ = folder_->newest(notes_);
  });
  bool found = checkpoint_.has_value();
  world_.broadcast(found);
  if (!found) return;
  if (!checkpoint_) checkpoint_.emplace();
  share_checkpoint(world_, *checkpoint_);
  saved_ = SavedRun::read_from(*checkpoint_);
}

std::optional<InheritedTask> Setup::find_inherited_task(const cli::Flags& flags) {
  if (saved_ && saved_->digests.contains("init")) return InheritedTask{saved_->task};
  if (!initial_) return {};
  const SavedModel initial = SavedModel::read_from(*initial_);
  inherit_model(initial, flags, settings_);
  return InheritedTask{initial.task, !settings_.replace_last};
}

Model Setup::define_run(const cli::Flags& flags) {
  if (saved_) add_notes(inherit_settings(*saved_, flags));
  const std::optional<InheritedTask> inherited = find_inherited_task(flags);
  add_notes(resolve_settings(flags, settings_));
  Model model = read_data(settings_, inherited, data_);
  if (inherited)
    data_.digests["init"] = initial_ ? initial_->weights_digest() : saved_->digests.at("init");
  settings_.optimizer.has_tables = !model.parameters().tables().empty();
  settings_.model = model.spelled_out();
  add_notes(
      data_.task.check_causality(model, saved_ && saved_->settings.at("model") == settings_.model));
  add_notes(check_precision(settings_.precision, *hardware_.device));
  model.set_precision(settings_.precision);

  const Index piece = settings_.micro_batch > 0 ? std::min(settings_.micro_batch, settings_.batch)
                                                : settings_.batch;
  run_ = {
      {defining_settings(flags), data_.task,
       std::min(data_.task.every_position ? kMostScoredSequences : kLargestEvaluationBlock, piece)},
      data_.digests,
      settings_.epoch_size > 0 ? settings_.epoch_size : data_.train->size()};
  run_.origin = {version(), build_digest(), hardware_.device->model()};
  if (saved_) {
    continue_saved_run(model.parameters());
  } else {
    run_.plan = plan_exchange(settings_.exchange, hardware_, model.parameters());
  }
  return model;
}

void Setup::continue_saved_run(const Parameters& parameters) {
  const SavedRun& saved = *saved_;
  const auto all_kept = [&](std::initializer_list<const char*> flags) {
    return std::all_of(flags.begin(), flags.end(),
                       [&](const char* flag) { return unchanged(saved, run_, flag); });
  };
  run_.plan = all_kept({"shards", "allreduce", "codec"})
                  ? continue_exchange(saved.plan, settings_.exchange, hardware_, parameters)
                  : plan_exchange(settings_.exchange, hardware_, parameters);
  TrainState& position = run_.position = saved.position;
  if (position.offset >= run_.train_samples) {  // The user has swapped in fewer samples.
    position.offset = 0;
    ++position.epochs_done;
  }
  add_notes(check_changes(saved, run_, settings_));
  if (!all_kept({"valid", "valid-labels", "valid-split", "valid-size", "loss"})) {
    position.best_step = position.validations_since_best = 0;
  }
}

Index Setup::most_samples() const {
  const Index scored =
      std::max(data_.valid ? data_.valid->size() : 0, data_.test ? data_.test->size() : 0);
  return std::max(Stepper::piece_size(settings_, run_.plan, run_.task, run_.train_samples),
                  std::min(scored, run_.evaluation_block));
}

void Setup::allocate(Model model) {
  const int state = static_cast<int>(settings_.optimizer.state_names().size());
  const int snapshot = hardware_.device->is_host() ? 1 + state : 0;
  const int votes = settings_.optimizer.by_vote ? 2 * run_.plan.turns() : 0;
  const int copies = 2 + votes + state + snapshot + (run_.plan.turns() > 1 ? 1 : 0);
  together(world_, [&] {
    memory_ =
        check_replica_fits(world_, *hardware_.device, model, run_.task, most_samples(), copies);
  });
  together(world_, [&] {
    replica_ = std::make_unique<Replica>(
        *hardware_.device, std::move(model), run_.task,
        Capacity{most_samples(), settings_.batch, run_.task.streams ? settings_.batch : 0});
  });
  replica_->loader.threads = hardware_.threads;
  replica_->loss.smoothing = static_cast<float>(settings_.label_smoothing);
  stepper_ = std::make_unique<Stepper>(world_, hardware_.backend, settings_, run_.plan, *replica_,
                                       *data_.train);
}

void Setup::adopt_library_plans() {
  std::set<PassShape> passes = stepper_->passes();
  for (const Dataset* scored : {data_.valid.get(), data_.test.get()}) {
    if (scored != nullptr)
      passes.merge(evaluation_passes(run_.task, *scored, run_.evaluation_block));
  }
  const bool continues = saved_ && saved_->origin.device == run_.origin.device;
  const std::vector<std::string> before =
      continues ? saved_->origin.plain_ops : std::vector<std::string>();
  const PlanChoice choice = choose_plans(world_, *replica_, passes, before);
  run_.origin.plain_ops = choice.plain;
  add_notes(choice.notes);
  if (continues && !std::ranges::includes(before, choice.plain)) {
    notes_.emplace_back(
        "not all of those took the plain way before, so the bits may differ from those of an "
        "unbroken run.");
  }
}

void Setup::load_state() {
  Parameters& parameters = replica_->model.parameters();
  if (!checkpoint_) {
    parameters.initialize(*replica_->stream, settings_.key(Purpose::kWeights));
    if (initial_)
      add_notes(load_initial_weights(std::move(*initial_), settings_.replace_last, *replica_));
    return;
  }
  parameters.load_values(*replica_->stream, *checkpoint_);
  load_carried(replica_->model, *replica_->stream, *checkpoint_);
  const bool must_have_state = unchanged(*saved_, run_, "optimizer") &&
                               unchanged(*saved_, run_, "momentum") &&
                               saved_->plan.coded.codec != Codec::kVote;
  if (Voter* voter = stepper_->voter()) {
    if (voter->load(*checkpoint_)) return stepper_->optimizer().load(*checkpoint_);
  } else if (must_have_state || stepper_->optimizer().has_state_in(*checkpoint_)) {
    return stepper_->optimizer().load(*checkpoint_);
  }
  run_.position.updates = 0;
  notes_.emplace_back("the optimizer's state starts from zero.");
}

void Setup::print_summary() const {
  say(world_, fmt::format("lockstep {}: {} on {}", version(), count_of(world_.size(), "rank"),
                          count_of(world_.topology().nodes(), "node")));
  print_ranks(world_, hardware_);
  for (const std::string& finding : data_.findings) say(world_, finding);
  say(world_, describe_data(data_, settings_));
  say(world_, layer_table(replica_->model, run_.task.input));
  say(world_, memory_);
  say(world_, describe_exchange(run_.plan, stepper_->reducer()));
  if (settings_.optimizer.has_tables && run_.plan.exchanges()) {
    say(world_, fmt::format("  and the rows that a step touches, in {}",
                            name_in(kCodecs, run_.plan.for_tables().codec)));
  }
  for (const std::string& text : notes_) note(world_, text);
}

}  // namespace lockstep
