#include "src/sync/rounds.h"

#include "ops/base/trace.h"
#include "src/job/shared_errors.h"
#include "src/sync/host_weights.h"

namespace lockstep {

Rounds::Rounds(const SyncContext& context, const LocalStepSettings& settings,
               const outer::Rule& rule, int threads, std::span<const WorkerRanks> workers,
               bool is_dry)
    : context_(context),
      settings_(settings),
      worker_(workers.front().group),
      layout_(averaged_tensors(context.parameters), rule, threads) {
  const SiteSettings& sites = settings.sites;
  if (is_dry) return;
  std::vector<int> numbers;
  std::unique_ptr<outer::Exchange> exchange;
  if (sites.is_on()) {
    numbers = {static_cast<int>(sites.site)};
    if (worker_.is_leader()) {
      run_ = std::make_unique<outer::StoredRun>(sites.store, sites.wait, signals_);
      exchange = std::make_unique<outer::StoreExchange>(layout_, signals_, *run_, numbers.front());
    }
  } else {
    for (const WorkerRanks& worker : workers) numbers.push_back(worker.number);
    const ProcessGroup first_ranks = context.group.split(worker_.is_leader() ? 0 : 1);
    exchange = outer::make_group_exchange(layout_, signals_, first_ranks.rank(), first_ranks.size(),
                                          outer::make_swap(first_ranks, signals_));
  }
  if (worker_.is_leader())
    loop_ = std::make_unique<outer::Loop>(layout_, signals_, std::move(exchange), numbers);
}

void Rounds::join(SiteEntry entry, SiteState saved) {
  const SiteSettings& sites = settings_.sites;
  entry_ = std::move(entry);
  site_ = std::move(saved);
  site_.sites.resize(sites.count());
  is_under_way_ = true;
  if (loop_) {
    loop_->set_round(site_.round);
    loop_->launch([&] {
      outer::RunDescription own{
          layout_.rule(),
          sites.min_sites > 0 ? static_cast<int>(sites.min_sites) : sites.count(),
          layout_.tensors(),
          {},
          entry_.settings};
      if (site_.run.empty())
        own.first_digests = outer::digests_of_tensors(layout_, loop_->weights());
      try {
        run_->join(own, {static_cast<int>(sites.site), entry_.identity, site_.run});
      } catch (const outer::NumberInUse& error) {
        refuse(
            "{} Give each site a --site of its own. If that job is gone for good, and its --out "
            "with it, add --allow-change site.",
            error.what());
      }
      entry_.after_joining(*run_);
    });
  }
  finish();
  if (stall_) throw SharedError(stall_->status(), stall_->what());
  if (loop_) site_.run = run_->description().digest;
}

void Rounds::start(Index round, bool is_trial) {
  is_under_way_ = true;
  site_.is_open = settings_.sites.is_on();
  if (!loop_) return;
  loop_->set_round(round - 1);
  is_trial ? loop_->start_trial() : loop_->start();
}

void Rounds::catch_up() {
  is_under_way_ = true;
  if (loop_) loop_->catch_up();
}

void Rounds::tell_of_divergence(Index round) {
  constexpr double kPatience = 5;
  if (!run_) return;
  loop_->cancel();
  loop_->launch([&] { run_->tell_of_divergence(static_cast<int>(settings_.sites.site), round); });
  poll(kPatience);
  loop_->cancel();
}

bool Rounds::finish() {
  if (!std::exchange(is_under_way_, false)) return !stall_;
  const TraceSpan span(context_.stream, Activity::kWaiting, "round wait");
  Outcome outcome = Outcome::kWaiting;
  for (const double started = now(); outcome == Outcome::kWaiting;)
    outcome = settings_.sites.is_on() ? poll_sites(now() - started) : poll_job();
  take_records();
  if (outcome == Outcome::kDone) return true;
  ExitStatus status = failure_ ? failure_->status() : ExitStatus::kFailed;
  std::string message = failure_ ? failure_->what() : "";
  worker_.broadcast(status);
  worker_.broadcast(message);
  if (outcome == Outcome::kFailed) throw SharedError(status, message);
  stall_.emplace(status, message);
  return false;
}

Rounds::Outcome Rounds::poll(double seconds) {
  try {
    return loop_->wait(seconds) ? Outcome::kDone : Outcome::kWaiting;
  } catch (const outer::Diverged& error) {
    failure_.emplace(error.status(),
                     fmt::format("{} Lower --lr, or use --clip-norm or --warmup.", error.what()));
    return Outcome::kFailed;
  } catch (const Error& error) {
    // A site's own state is sound whatever the store has done, so it can save first.
    if (!run_ && dynamic_cast<const outer::RoundError*>(&error) == nullptr) throw;
    failure_ = error;
    return run_ ? Outcome::kStalled : Outcome::kFailed;
  }
}

// The other ranks of the worker hear from the first whenever a long wait has got somewhere.
Rounds::Outcome Rounds::poll_job() {
  Outcome outcome = Outcome::kWaiting;
  const Index progress = signals_.progress;
  const double started = now();
  for (Watchdog watchdog(context_.group.timeout()); loop_;) {
    outcome = poll(1e-3);
    if (outcome != Outcome::kWaiting || (signals_.progress > progress && now() - started > 0.1))
      break;
    watchdog.idle([] { return "the other workers' updates"; });
  }
  worker_.broadcast(outcome);
  return outcome;
}

Rounds::Outcome Rounds::poll_sites(double waited) {
  constexpr double kGrace = 2;  // Enough for most updates to leave, so that the others can go on.
  Outcome outcome = loop_ ? poll(0.2) : Outcome::kWaiting;
  const bool must_stop = std::ranges::max(worker_.all_gather(entry_.must_stop() ? 1 : 0)) == 1;
  if (loop_ && outcome == Outcome::kWaiting && must_stop && waited > kGrace) {
    loop_->cancel();
    const std::string pending = signals_.pending();
    failure_.emplace(
        ExitStatus::kStopped,
        fmt::format("the job had to stop while {}.",
                    pending.empty() ? "it waited for " + settings_.sites.store : pending));
    outcome = Outcome::kStalled;
  }
  for (const std::string& text : signals_.take_notes()) entry_.note(text);
  worker_.broadcast(outcome);
  return outcome;
}

void Rounds::take_records() {
  const std::vector<outer::RoundRecord> records =
      loop_ ? loop_->take_records() : std::vector<outer::RoundRecord>();
  if (!settings_.sites.is_on()) return;
  for (const outer::RoundRecord& record : records) {
    for (int number = 0; number < settings_.sites.count(); ++number) {
      Attendance& site = site_.sites[number];
      const auto update = std::ranges::find(record.members, number, &outer::Update::worker);
      const bool was_absent = !site.absences.empty() && site.absences.back().end == record.round;
      if (update != record.members.end()) {
        ++site.rounds;
        site.samples += update->samples;
        if (was_absent)
          entry_.note(fmt::format("site {} is back, from round {} on.", number, record.round));
        continue;
      }
      site.samples_left_out += entry_.samples_of(number, record.round);
      if (!was_absent) {
        site.absences.push_back({record.round});
        entry_.note(fmt::format("round {} has closed without site {}.", record.round, number));
      }
      site.absences.back().end = record.round + 1;
    }
  }
  Index round = loop_ ? loop_->round() : 0;
  worker_.broadcast(round);
  if (round > std::exchange(site_.round, round)) site_.is_open = false;
}

}  // namespace lockstep
