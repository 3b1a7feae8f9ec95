#include "src/train/train.h"

#include "src/checkpoint/go_back.h"
#include "src/checkpoint/restore.h"
#include "src/data/picture_check.h"
#include "src/infer/library_plans.h"
#include "src/job/shared_errors.h"
#include "src/job/version.h"
#include "src/monitor/trace_report.h"
#include "src/train/definition.h"
#include "src/train/initial_model.h"
#include "src/train/loop.h"
#include "src/train/memory.h"
#include "src/train/overview.h"
#include "src/train/resolve.h"
#include "src/train/resume.h"
#include "src/train/site.h"

namespace lockstep {
namespace {

void check_same_data(const Job& job, const TrainData& data) {
  std::map<std::string, std::string> digests;
  for (const auto& [flag, digest] : data.digests) digests["the digest of --" + flag] = digest;
  digests["the size of --test"] = std::to_string(data.test ? data.test->size() : 0);
  check_same(job, digests);
}

// A resumed run keeps to the fallbacks that it took before.
void adopt_library_plans(const Job& job, const std::optional<SavedRun>& saved, Device& device,
                         std::span<const Op> ops, SavedRun& run, Notes& notes) {
  const bool continues = saved && saved->origin.device == run.origin.device;
  const std::vector<std::string> before =
      continues ? saved->origin.plain_ops : std::vector<std::string>();
  const PlanChoice choice = choose_plans(job, device, ops, before);
  run.origin.plain_ops = choice.plain;
  notes.add(choice.notes);
  if (continues && !std::ranges::includes(before, choice.plain)) {
    notes.emplace_back(
        "not all of those took the fallback path before, so the bits may differ from those of an "
        "unbroken run.");
  }
}

void restore_shared_state(const Job& job, const StartingPoint& start, Trainer& trainer,
                          Replica& replica, SavedRun& run, Notes& notes) {
  StateDict state = state_of_worker(trainer.state_dict(run.state), StateTensor::kAll);
  const auto is_optimizers = [](const StateTensor& tensor) {
    return !tensor.path.starts_with("model/") && !tensor.path.starts_with("carried/");
  };
  // After a change of optimizer or codec, the checkpoint may not have the state that is now needed.
  const auto first = std::ranges::find_if(state, is_optimizers);
  if (first != state.end() && start.checkpoint.find(first->path) == nullptr &&
      !unchanged(start.saved.value(), run, {"optimizer", "momentum", "codec", "sync-every"})) {
    std::erase_if(state, is_optimizers);
    run.state.updates = 0;
    notes.emplace_back("the optimizer's state starts from zero.");
  }
  run_and_share_errors(job, [&] { check_holds(start.checkpoint, state); });
  job.while_busy([&] { restore(job, start.checkpoint, state, *replica.stream); });
  replica.model.parameters().refresh_working_copy(*replica.stream);
}

// Loads the state, and makes its checkpoint the folder's latest.
void resume(const Job& job, const StartingPoint& start, const TrainSettings& settings,
            Trainer& trainer, Replica& replica, SavedRun& run, Notes& notes) {
  restore_shared_state(job, start, trainer, replica, run, notes);
  const Index without_state = restore_workers(
      job, *start.parts, trainer.outer_loop().worker_states(),
      [&] { return trainer.state_dict(run.state); }, *replica.stream);
  if (without_state > 0 && run.state.step > 0) {
    notes.emplace_back(trim(fmt::format(
        "{} of {} must start from the global weights, so the bits will differ from those of an "
        "unbroken run. {}",
        without_state, count_of(count_workers(run.plan, settings.exchange.local), "worker"),
        start.lost_part)));
  }
  if (start.goes_back)
    return notes.add(go_back(job, start.folder.get(), *start.parts, settings.from, run.state));
  run_on_leader(job, [&] {
    const std::string name = io::Path(start.checkpoint.name).filename();
    // Its loss cannot be compared with those to come, but it may be the best model there is.
    if (const Index step = start.saved.value().state.best_step;
        step > 0 && run.state.best_step == 0) {
      const std::string kept = fmt::format("best-until-{}.h5", run.state.step);
      if (exists(*start.folder / kBest) && !exists(*start.folder / kept))
        start.folder->copy_as(kept, kBest);
      notes.push_back(
          fmt::format("the validation has changed, so {} starts anew. Step {} is kept as {}.",
                      kBest, step, kept));
    }
    notes.add(repair_best(*start.folder, name, run.state));
    start.folder->publish(name, run.state.stands_as_best());
  });
}

Remaining remaining_of(const TrainSettings& settings, const SavedRun& run) {
  const Index steps =
      total_steps(settings.epochs, settings.steps, settings.batch, run.train_samples, run.state);
  return {run.task.filled_share * static_cast<double>(std::min(settings.batch, run.train_samples)),
          std::max<Index>(0, steps - run.state.step)};
}

void check_memory(const Job& job, const TrainSettings& settings, const RunDefinition& defined,
                  const RunMemory& memory, Notes& notes) {
  if (settings.recompute == Recompute::kAll && memory.blocks == 0)
    notes.emplace_back(
        "--recompute all has no effect on a model with no residual or repeat block.");
  if (settings.partition == PartitionChoice::kNode && memory.why_partition.empty())
    notes.emplace_back(settings.exchange.local.divides_job()
                           ? "--partition node has no effect: under local steps it needs "
                             "--allreduce hierarchical, and several ranks on a node."
                           : "--partition node has no effect: it needs several ranks on a node, "
                             "and matrices to train that are large enough for a codec.");
  if (memory.refusal.empty()) return;
  if (settings.json && job.is_leader())
    print_out("{}\n", figures_of_run(settings, defined.model, memory, nullptr,
                                     remaining_of(settings, defined.run)));
  throw SharedError(ExitStatus::kBadInput, memory.refusal);
}

// Every node has the whole state, so the leader's alone saves it.
std::vector<int> choose_writers(const Job& job, const PartStore& parts, const Partition& partition,
                                Notes& notes) {
  if (!partition.is_on()) return {0};
  const std::vector<bool> shares = parts.share_leaders_folder();
  std::vector<int> writers;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (shares[rank] && job.topology().node_of[rank] == 0) writers.push_back(rank);
  }
  if (std::ranges::count(shares, false) > 0)
    notes.push_back(
        fmt::format("not all ranks see one --out. The checkpoints lie where {} sees it, so losing "
                    "that disk would lose the run. Losing any other node costs no checkpoint.",
                    rank_name(job, 0)));
  return writers;
}

// For a new run. Returns notes for the user.
std::vector<std::string> set_first_weights(const Job& job, const StartingPoint& start, Key key,
                                           Replica& replica) {
  if (start.initial) return {load_initial_weights(job, *start.initial, key, replica)};
  run_and_share_errors(job, [&] { replica.model.parameters().initialize(*replica.stream, key); });
  return {};
}

RunDefinition read_settings_and_data(const Job& job, TrainFlags& flags, StartingPoint& start,
                                     const Hardware& hardware, Notes& notes) {
  TrainSettings given = get_and_share_errors(job, [&] {
    return resolve_settings(flags, start.saved ? &*start.saved : nullptr,
                            start.initial_model ? &*start.initial_model : nullptr, notes);
  });
  for (DataFiles* files : {&given.data.train, &given.data.valid, &given.data.test})
    check_pictures(job, *files, true, hardware.threads);
  const SavedModel* first = start.saved           ? &*start.saved
                            : start.initial_model ? &*start.initial_model
                                                  : nullptr;
  prepare_examples(job, given.data, first != nullptr ? &first->task : nullptr,
                   start.saved && start.saved->setting("loss-on").empty());
  return get_and_share_errors(job, [&] { return define_run(start, given, hardware, notes); });
}

void announce(Job& job, const Hardware& hardware, const std::string& overview, const Notes& notes) {
  say(job, fmt::format("lockstep {}: {} on {}", version(), count_of(job.size(), "rank"),
                       count_of(job.topology().nodes(), "node")));
  print_ranks(job, hardware);
  say(job, overview);
  for (const std::string& text : notes) note(job, text);
}

}  // namespace

ExitStatus train(Job& job, TrainFlags& flags) {
  resolve_local_flags(job, flags);
  const TrainSettings& local = flags.settings;
  StopConditions stop(local.time_limit);
  const Hardware hardware = open_hardware(job, local.hardware);
  Device& device = *hardware.device;
  std::optional<Trace> trace;
  if (!local.output.trace.empty()) trace.emplace(device).times_ops = local.output.traces_ops;

  Notes notes;
  StartingPoint start = find_starting_point(job, local, notes);
  RunDefinition defined = read_settings_and_data(job, flags, start, hardware, notes);
  const TrainSettings& settings = defined.settings;
  const TrainData& data = defined.data;
  SavedRun& run = defined.run;
  check_same_data(job, data);

  const RunMemory memory = plan_memory(job, hardware, defined);
  check_memory(job, settings, defined, memory, notes);
  if (!settings.dry_run)
    adopt_library_plans(job, start.saved, device, memory.library_ops, run, notes);

  // A dry run on a CPU then takes no memory, so a login node can make it. NCCL needs a real GPU.
  MetaDevice meta(device);
  Device& home = settings.dry_run && device.is_host() ? meta : device;
  const Sampler sampler(*data.train, run.task, settings, run.plan.shards());
  const std::unique_ptr<Replica> replica = get_and_share_errors(job, [&] {
    return std::make_unique<Replica>(home, std::move(defined.model), run.task, memory.capacity);
  });
  replica->loader.threads = hardware.threads;
  Parameters& parameters = replica->model.parameters();
  Trainer trainer(job, hardware.backend, run.plan, settings, sampler, *replica, hardware.threads);

  const std::string overview = overview_of_run(settings, data, replica->model, memory, trainer);
  if (settings.dry_run) {
    print_ranks(job, hardware);
    for (const std::string& text : notes) note(job, text);
    const Remaining remaining = remaining_of(settings, run);
    const std::string text =
        settings.json ? figures_of_run(settings, replica->model, memory, &trainer, remaining)
                      : fmt::format("{}\n{}\nThis was a dry run: nothing was written.", overview,
                                    cost_of_run(replica->model, trainer, remaining));
    if (job.is_leader()) print_out("{}\n", text);
    return ExitStatus::kDone;
  }

  std::optional<TrainLoop> loop;
  return abort_on_lone_failure(job, [&] {
    const Key key = settings.key(Purpose::kWeights);
    const std::vector<WorkerState> workers = trainer.outer_loop().worker_states();
    start.parts->check_writable(!workers.empty() && workers.front().ranks.group.is_leader());
    if (start.saved) {
      resume(job, start, settings, trainer, *replica, run, notes);
    } else {
      notes.add(set_first_weights(job, start, key, *replica));
    }
    const Index last_step =
        total_steps(settings.epochs, settings.steps, settings.batch, run.train_samples, run.state);
    SiteEntry entry = entry_of_site(job, settings, run, sampler, last_step);
    entry.must_stop = [&] { return stop.must_stop(loop ? loop->longest_save() : 0, 0); };
    trainer.outer_loop().begin(run.state, last_step, std::move(entry), run.site);
    run.site = trainer.outer_loop().site_state();
    start.parts->remove_all_but(start.folder ? start.folder->parts_in_use() : std::nullopt,
                                !workers.empty());
    loop.emplace(job, settings, data, run, *replica, trainer, start,
                 SaveOptions{settings.output.part_bytes(), memory.takes_snapshot,
                             originals_of_frozen(parameters, start.weights(), key),
                             choose_writers(job, *start.parts, parameters.partition(), notes)});
    start.initial.reset();
    start.checkpoint = {};  // An open file would keep its space once it is deleted.

    announce(job, hardware, overview, notes);
    const ExitStatus status = loop->run(stop, start.saved.has_value());
    if (trace) report_trace(job, *trace, settings.output.trace);
    return status;
  });
}

}  // namespace lockstep
