#include "src/train/train.h"

#include "src/checkpoint/restore.h"
#include "src/infer/evaluation.h"
#include "src/infer/library_plans.h"
#include "src/job/together.h"
#include "src/job/version.h"
#include "src/model/layer_table.h"
#include "src/monitor/trace_report.h"
#include "src/train/definition.h"
#include "src/train/initial_model.h"
#include "src/train/loop.h"
#include "src/train/resume.h"

namespace lockstep {
namespace {

std::string describe_data(const TrainData& data, const TrainSettings& settings) {
  const Task& task = data.task;
  std::string text = fmt::format("data: {} to train on", count_of(data.train->size(), "sample"));
  if (data.valid) text += fmt::format(", {} to validate", with_commas(data.valid->size()));
  if (data.test) text += fmt::format(", {} to test", with_commas(data.test->size()));
  const std::string outputs = task.vocabulary
                                  ? fmt::format("a vocabulary of {} {}", with_commas(task.outputs),
                                                task.vocabulary->tokenizer()
                                                    ? "tokens"
                                                    : name_in(kTokenKinds, task.vocabulary->kind()))
                              : takes_classes(task.loss) ? with_commas(task.outputs) + " classes"
                                                         : count_of(task.outputs, "target");
  return fmt::format("{}; {}; batch {}{}", text, outputs, settings.batch,
                     task.streams ? ", as streams" : "");
}

std::string describe_exchange(const ExchangePlan& plan, const Reducer& reducer, bool has_tables) {
  if (!plan.exchanges()) return "gradients: one rank, so 0 bytes a step and no codec";
  const auto bytes = [&](Codec codec) {
    return format_bytes(static_cast<double>(reducer.bytes_per_step(codec)));
  };
  std::string text =
      fmt::format("gradients: {} in {}, by {} ({}) over {}\n  rank 0 sends {} a step",
                  name_in(kCodecs, plan.coded.codec), count_of(plan.shards(), "shard"),
                  name_in(kAlgorithms, plan.coded.algorithm), plan.reason,
                  reducer.communicator().transport(), bytes(plan.coded.codec));
  if (plan.coded.codec != Codec::kFp32)
    text += fmt::format(", against {} in fp32", bytes(Codec::kFp32));
  if (has_tables)
    text += fmt::format("\n  and the rows that a step touches, in {}",
                        name_in(kCodecs, plan.for_tables().codec));
  return text;
}

void check_same_data(const Job& job, const TrainData& data) {
  std::map<std::string, std::string> digests;
  for (const auto& [flag, digest] : data.digests) digests["the digest of --" + flag] = digest;
  digests["the size of --test"] = std::to_string(data.test ? data.test->size() : 0);
  check_same(job, digests);
}

// How many buffers of the weights' size a rank needs. On a CPU, the snapshot counts too.
int count_buffers(const TrainSettings& settings, const RunDefinition& defined,
                  const Device& device) {
  const SyncKind& sync = choose_sync(settings.exchange);
  const int turns = defined.run.plan.turns();
  const int state =
      1 + static_cast<int>(
              sync.update_for(settings.optimizer).state_names(defined.model.parameters()).size());
  const int gradients = turns > 1 ? 2 : 1;
  return state * (device.is_host() ? 2 : 1) + gradients + sync.buffers_per_shard * turns;
}

// `passes` are those of training. A resumed run keeps to the fallbacks that it took before.
void adopt_library_plans(const Job& job, const std::optional<SavedRun>& saved,
                         const TrainData& data, std::set<PassShape> passes, Replica& replica,
                         SavedRun& run, Notes& notes) {
  for (const Dataset* scored : {data.valid.get(), data.test.get()}) {
    if (scored != nullptr) passes.merge(evaluation_passes(run.task, *scored, run.evaluation_block));
  }
  const bool continues = saved && saved->origin.device == run.origin.device;
  const std::vector<std::string> before =
      continues ? saved->origin.plain_ops : std::vector<std::string>();
  const PlanChoice choice = choose_plans(job, replica, passes, before);
  run.origin.plain_ops = choice.plain;
  notes.add(choice.notes);
  if (continues && !std::ranges::includes(before, choice.plain)) {
    notes.emplace_back(
        "not all of those took the fallback path before, so the bits may differ from those of an "
        "unbroken run.");
  }
}

// After a change of optimizer or codec, the checkpoint may not have the state that is now needed.
bool keeps_optimizer_state(const StartingPoint& start, const SavedRun& run,
                           const StateDict& needed) {
  return needed.empty() || start.checkpoint.find(needed.front().path) != nullptr ||
         unchanged(start.saved.value(), run, {"optimizer", "momentum", "codec"});
}

void load_state(const Job& job, const StartingPoint& start, const Stepper& stepper,
                const Sync& sync, Replica& replica, SavedRun& run, Notes& notes) {
  const bool with_sync = keeps_optimizer_state(start, run, sync.state_dict());
  const StateDict state = stepper.state_dict(with_sync);
  together(job, [&] { check_holds(start.checkpoint, state); });
  restore(job, start.checkpoint, state, *replica.stream);
  replica.model.parameters().refresh_working_copy(*replica.stream);
  by_leader(job, [&] {
    if (start.goes_back)
      return notes.add(start.folder->go_back_to(start.checkpoint.name, run.state));
    start.folder->publish(start.checkpoint.name, run.state.is_best());
  });
  if (with_sync) return;
  run.state.updates = 0;
  notes.emplace_back("the optimizer's state starts from zero.");
}

}  // namespace

ExitStatus train(Job& job, const cli::Flags& flags, TrainSettings& settings) {
  const StopConditions stop(settings.time_limit);
  const Hardware hardware = open_hardware(job, settings.hardware);
  Device& device = *hardware.device;
  std::optional<Trace> trace;
  if (!settings.output.trace.empty()) trace.emplace(device).times_ops = settings.output.traces_ops;

  Notes notes;
  StartingPoint start = find_starting_point(job, settings, notes);
  RunDefinition defined =
      together_get(job, [&] { return define_run(start, flags, hardware, settings, notes); });
  if (start.saved) start.initial.reset();
  const TrainData& data = defined.data;
  SavedRun& run = defined.run;
  check_same_data(job, data);

  const Sampler sampler(*data.train, run.task, settings, run.plan.shards());
  const Index scored =
      std::max(data.valid ? data.valid->size() : 0, data.test ? data.test->size() : 0);
  const Capacity capacity{std::max(sampler.micro_batch(), std::min(scored, run.evaluation_block)),
                          settings.batch, sampler.streams()};
  const std::string memory = together_get(job, [&] {
    return check_replica_fits(job, device, defined.model, run.task, capacity.samples,
                              count_buffers(settings, defined, device));
  });
  const std::unique_ptr<Replica> replica = together_get(job, [&] {
    return std::make_unique<Replica>(device, std::move(defined.model), run.task, capacity);
  });
  replica->loader.threads = hardware.threads;
  replica->loss.smoothing = static_cast<float>(settings.label_smoothing);
  Parameters& parameters = replica->model.parameters();
  const std::unique_ptr<Sync> sync = choose_sync(settings.exchange)
                                         .make({job, hardware.backend, run.plan, settings.optimizer,
                                                parameters, device, *replica->stream});
  Stepper stepper(job, run.plan, sampler, settings.seed, *replica, *sync);

  std::optional<TrainLoop> loop;
  return abort_on_lone_failure(job, [&] {
    adopt_library_plans(job, start.saved, data, sampler.passes(), *replica, run, notes);
    if (start.saved) {
      load_state(job, start, stepper, *sync, *replica, run, notes);
    } else {
      together(job, [&] {
        parameters.initialize(*replica->stream, settings.key(Purpose::kWeights));
        if (start.initial)
          notes.add(
              load_initial_weights(std::move(*start.initial), settings.replace_last, *replica));
      });
    }
    const Reducer& reducer = sync->reducer();
    const Index bytes_saved =
        reducer.bytes_per_step(Codec::kFp32) - reducer.bytes_per_step(run.plan.coded.codec);
    loop.emplace(job, settings, data, run, *replica, stepper, start.folder.get(), bytes_saved);

    say(job, fmt::format("lockstep {}: {} on {}", version(), count_of(job.size(), "rank"),
                         count_of(job.topology().nodes(), "node")));
    print_ranks(job, hardware);
    for (const std::string& finding : data.findings) say(job, finding);
    say(job, describe_data(data, settings));
    say(job, layer_table(replica->model, run.task.input));
    say(job, memory);
    say(job, describe_exchange(run.plan, reducer, !parameters.tables().empty()));
    for (const std::string& text : notes) note(job, text);

    const ExitStatus status = loop->run(stop, start.saved.has_value());
    if (trace) report_trace(job, *trace, settings.output.trace);
    return status;
  });
}

}  // namespace lockstep
