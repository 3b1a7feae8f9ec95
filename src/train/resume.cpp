#include "src/train/resume.h"

#include <set>

namespace lockstep {
namespace {

std::string value_of(const SavedRun& run, const std::string& flag) {
  return run.digests.contains(flag) ? run.digests.at(flag) : run.setting(flag);
}

Index count_of_flag(const SavedRun& run, const std::string& flag) {
  const std::string text = value_of(run, flag);
  return text.empty() ? 0 : cli::parse_whole(text, 0);
}

bool is_harmless(const SavedRun& saved, const SavedRun& now, const std::string& flag) {
  if (flag == "epochs" || flag == "steps") return true;  // check_length decides.
  if (flag == "encoding") return true;                   // The digests decide.
  if (flag == "allreduce" || flag == "shards") return now.plan.gives_same_bits_as(saved.plan);
  if (flag == "valid-every") return value_of(now, "patience").empty();
  // These come and go with the optimizer, the codec or --sync-every, whose change has to be
  // allowed.
  const std::set<std::string> dependent{"momentum",   "beta1",    "beta2",          "epsilon",
                                        "sync-delay", "outer-lr", "outer-momentum", "sparse-share"};
  return dependent.contains(flag) && (value_of(saved, flag).empty() || value_of(now, flag).empty());
}

std::string describe_change(const SavedRun& saved, const SavedRun& now, const std::string& flag) {
  const std::string before = value_of(saved, flag);
  const std::string after = value_of(now, flag);
  if (now.settings.contains(flag)) {
    return fmt::format("--{} was {} and is now {}", flag, before.empty() ? "not set" : before,
                       after.empty() ? "not set" : after);
  }
  return fmt::format("--{} {}", flag,
                     !saved.digests.contains(flag) ? "is new"
                     : after.empty()               ? "is missing"
                                                   : "holds other data");
}

void check_length(const SavedRun& saved, const SavedRun& now, const TrainSettings& settings,
                  std::vector<std::string>& notes) {
  const auto length = [&](const SavedRun& run) {
    return total_steps(count_of_flag(run, "epochs"), count_of_flag(run, "steps"), settings.batch,
                       now.train_samples, now.state);
  };
  const Index planned = total_steps(count_of_flag(saved, "epochs"), count_of_flag(saved, "steps"),
                                    std::max<Index>(1, count_of_flag(saved, "batch")),
                                    saved.train_samples, saved.state);
  const Index before = length(saved);
  const Index after = length(now);
  const std::string flag = settings.steps > 0 ? "steps" : "epochs";
  if (after < before && !settings.allows_change(flag)) {
    refuse(
        "{} holds a run of {}, and --{} cuts it to {}. Use --stop-after to pause it, or add "
        "--allow-change {}.",
        settings.output.folder.string(), count_of(before, "step"), flag, with_commas(after), flag);
  }
  if (before != planned) {
    notes.push_back(fmt::format(
        "with {}, the run's epochs end at step {}, not {}.",
        unchanged(saved, now, {"batch"}) ? "the new number of samples" : "the new --batch",
        with_commas(before), with_commas(planned)));
  }
  if (after != planned && settings.schedule.decays() && now.state.step < std::min(after, planned)) {
    const auto rate = [&](Index total) {
      return settings.schedule.rate(settings.optimizer.rate.value_or(0), now.state.step, total,
                                    now.state.epochs_done + 1);
    };
    notes.push_back(
        fmt::format("the {} schedule moves with the end of the run: the next step has a "
                    "learning rate of {:.3g}, in place of {:.3g}.",
                    settings.schedule.show(), rate(after), rate(planned)));
  }
  if (after != before && settings.schedule.decays()) {
    notes.push_back(
        fmt::format("--{} bends the {} schedule: it now ends at step {}, not {}, so the result "
                    "will differ from that of a run of this length from the start.",
                    flag, settings.schedule.show(), with_commas(after), with_commas(before)));
  }
}

void note_other_bits(const SavedRun& saved, const SavedRun& now, std::vector<std::string>& notes) {
  const auto differ = [&](const std::string& cause) {
    notes.push_back(cause + ", so the bits may differ from those of an unbroken run.");
  };
  if (saved.origin.build != now.origin.build) {
    differ(fmt::format("the checkpoint was written by another build (of version {})",
                       printable(saved.origin.version)));
  }
  if (saved.origin.device != now.origin.device)
    differ("the checkpoint was written on " + printable(saved.origin.device));
  if (!now.plan.gives_same_bits_as(saved.plan)) {
    differ(fmt::format("the run had {} on {} and now has {} on {}",
                       count_of(saved.plan.shards(), "shard"), count_of(saved.plan.ranks(), "rank"),
                       count_of(now.plan.shards(), "shard"), count_of(now.plan.ranks(), "rank")));
  }
}

}  // namespace

Index total_steps(Index epochs, Index steps, Index batch, Index samples, const TrainState& state) {
  if (steps > 0) return steps;
  const Index later_epochs = epochs - state.epochs_done - 1;
  return state.step + ceil_div(samples - state.offset, batch) +
         later_epochs * ceil_div(samples, batch);
}

bool unchanged(const SavedRun& saved, const SavedRun& now, const std::vector<std::string>& flags) {
  return std::ranges::all_of(
      flags, [&](const std::string& flag) { return value_of(saved, flag) == value_of(now, flag); });
}

std::vector<std::string> check_changes(const SavedRun& saved, const SavedRun& now,
                                       const TrainSettings& settings) {
  std::set<std::string> flags;
  for (const auto* values : {&now.settings, &now.digests, &saved.digests}) {
    for (const auto& entry : *values) flags.insert(entry.first);
  }
  std::vector<std::string> notes;
  std::vector<std::string> refused;
  std::vector<std::string> changes;
  for (const std::string& flag : flags) {
    if (unchanged(saved, now, {flag}) || is_harmless(saved, now, flag)) continue;
    if (settings.allows_change(flag)) {
      notes.push_back(describe_change(saved, now, flag) + ".");
    } else {
      refused.push_back(flag);
      changes.push_back(describe_change(saved, now, flag));
    }
  }
  if (!refused.empty()) {
    refuse(
        "{} holds a run with other settings: {}. Choose another --out, or add --allow-change {}.",
        settings.output.folder.string(), join(changes, "; "), join(refused, ","));
  }
  check_length(saved, now, settings, notes);
  note_other_bits(saved, now, notes);
  return notes;
}

}  // namespace lockstep
