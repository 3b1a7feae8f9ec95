#include "collectives/outer/store_exchange.h"

#include <fmt/ranges.h>

#include <future>

#include "ops/base/clock.h"
#include "ops/base/text.h"

namespace lockstep::outer {
namespace {

std::string members_name(Index round) { return fmt::format("rounds/{}/members", round); }
std::string return_name(Index round, int site) {
  return fmt::format("rounds/{}/returns-{}", round, site);
}

}  // namespace

UpdateAddress StoreExchange::address_of(int site) const {
  return {run_.description().digest, round_, site, base_};
}

Gathered StoreExchange::gather(Index round, const std::string& base, std::vector<Update> own) {
  constexpr double kWorthANote = 10;
  round_ = round;
  base_ = base;
  slots_ = std::vector<Slot>(sites());
  if (!own.empty()) slots_[site_].update = put_unless_standing(std::move(own.front()));
  bool has_noted = false;
  std::optional<Sites> members;
  for (const double started = now();; signals_.sleep(poll_interval(now() - started))) {
    const double waited = now() - started;
    if (!members) members = members_of(round);
    Sites missing = fetch_missing(members);
    const bool is_late = site_ == kOnlooker || waited >= run_.wait();
    if (!members && site_ != kOnlooker && may_leave_out() &&
        sites() - std::ssize(missing) >= run_.description().min_sites &&
        (is_late || std::ranges::none_of(missing, [&](int site) { return is_expected(site); }))) {
      std::vector<int> present;
      for (int site = 0; site < sites(); ++site) {
        if (!missing.contains(site)) present.push_back(site);
      }
      members = members_in(round, run_.write(members_name(round), {{"members", present}}));
      missing = fetch_missing(members);
    }
    if (missing.empty() && (members || !may_leave_out())) break;
    const bool is_judging =
        std::ranges::any_of(missing, [&](int site) { return slots_[site].fault_since > 0; });
    if (is_late && signals_.is_awaited && !is_judging) give_up(missing, waited);
    signals_.set_pending(describe(missing));
    if (waited > kWorthANote && signals_.is_awaited && !std::exchange(has_noted, true))
      signals_.note(describe(missing) + ".");
  }
  signals_.set_pending("");
  Gathered all;
  for (Slot& slot : std::exchange(slots_, {})) {
    if (slot.update && (!members || members->contains(slot.update->worker)))
      all.updates.push_back(std::move(*slot.update));
  }
  return all;
}

// Returns the update that the store then has from this site.
std::optional<Update> StoreExchange::put_unless_standing(Update own) {
  if (own.has_diverged) {
    run_.tell_of_divergence(site_, round_);
    throw Diverged(fmt::format("site {}", site_));
  }
  const UpdateAddress address = address_of(site_);
  Slot& standing = slots_[site_];
  if (!has_put_anew_) fetch(site_);
  if (!standing.update) {
    bool is_new = false;
    objects_.write(address, own, [&](const std::string& name, std::string_view bytes) {
      is_new = run_.store().put(name, bytes);
    });
    if (is_new) {
      has_put_anew_ = true;
      return own;
    }
    fetch(site_);
  }
  const bool differs = standing.update && (standing.update->bytes != own.bytes ||
                                           standing.update->is_last != own.is_last);
  if (differs && has_put_anew_)
    throw NumberInUse(ExitStatus::kBadInput,
                      fmt::format("site {} is in use by another job, which has written {}.", site_,
                                  run_.store().path_of(address.name())));
  if (differs && !repeats_)
    throw NumberInUse(
        ExitStatus::kBadInput,
        fmt::format("{} is not what this site has computed: an earlier run has used the store, or "
                    "another job is site {}.",
                    run_.store().path_of(address.name()), site_));
  return std::move(standing.update);
}

void StoreExchange::fetch(int site) {
  const UpdateAddress address = address_of(site);
  Slot& slot = slots_[site];
  try {
    slot = {objects_.read(address, [&](const std::string& name, Index most) {
      return run_.store().get(name, most);
    })};
  } catch (const Unusable& fault) {
    const bool may_grow = run_.may_be_arriving(fault);
    if (!may_grow) run_.check_agrees_with(site);
    slot.fault = fmt::format("{} {}", address.name(), fault.what());
    slot.fault_since = may_grow ? 0 : slot.fault_since > 0 ? slot.fault_since : now();
    run_.check_not_lasting(address.name(), fault, slot.fault_since, advice_on_update_of(site));
  }
}

// Looks once for each update that is needed, and returns the sites that are still missing.
StoreExchange::Sites StoreExchange::fetch_missing(const std::optional<Sites>& members) {
  constexpr size_t kMostAtOnce = 16;
  Sites missing;
  std::vector<std::future<void>> fetches;
  const auto finish = [&] {
    for (std::future<void>& one : std::exchange(fetches, {})) one.get();
  };
  for (int site = 0; site < sites(); ++site) {
    if (slots_[site].update || (members && !members->contains(site))) continue;
    missing.insert(site);
    fetches.push_back(std::async(std::launch::async, [this, site] { fetch(site); }));
    if (fetches.size() == kMostAtOnce) finish();
  }
  finish();
  std::erase_if(missing, [&](int site) { return slots_[site].update.has_value(); });
  return missing;
}

// Empty while the round is open, and where every round has all sites.
std::optional<StoreExchange::Sites> StoreExchange::members_of(Index round) {
  if (!may_leave_out() || round == 0) return {};
  if (const auto known = members_.find(round); known != members_.end()) return known->second;
  const std::optional<Record> record = run_.read(members_name(round));
  return record ? std::optional(members_in(round, *record)) : std::nullopt;
}

StoreExchange::Sites StoreExchange::members_in(Index round, const Record& record) {
  const Record listed = record.value("members", Record::array());
  Sites members;
  for (const Record& site : listed) {
    if (site.is_number_integer() && site >= 0 && site < sites()) members.insert(site.get<int>());
  }
  if (members.size() != listed.size() || std::ssize(members) < run_.description().min_sites)
    throw RoundError(ExitStatus::kFailed,
                     fmt::format("{} is damaged: it does not list enough of the run's sites.",
                                 run_.store().path_of(members_name(round))));
  members_.erase(members_.begin(), members_.lower_bound(round_ - 1));
  return members_[round] = members;
}

bool StoreExchange::is_expected(int site) {
  const std::optional<Sites> before = members_of(round_ - 1);
  return !before || before->contains(site) || !slots_[site].fault.empty() ||
         run_.store().get(return_name(round_, site), 0);
}

Index StoreExchange::round_to_reach(Index done) {
  if (site_ == kOnlooker || !may_leave_out()) return done;
  Index last = done;
  bool was_left_out = false;
  for (std::optional<Sites> members; (members = members_of(last + 1)); ++last)
    was_left_out |= !members->contains(site_);
  if (was_left_out) return last;
  // Rounds that closed with this site are computed again, which gives it the state that it had.
  const std::optional<Sites> members = members_of(done);
  if (last == done && members && !members->contains(site_))
    run_.store().put(return_name(done + 1, site_), "\n");
  return done;
}

// Where waiting longer would not help, it says so, and the job is not requeued.
void StoreExchange::give_up(const Sites& missing, double waited) {
  if (site_ == kOnlooker) throw SitesAbsent(describe(missing) + ".");
  for (const int site : missing) {
    const UpdateAddress next{"", round_ + 1, site};
    if (!may_leave_out() && run_.store().get(next.name(), 0) &&
        !run_.store().get(address_of(site).name(), 0))
      throw RoundError(
          ExitStatus::kFailed,
          fmt::format("{} is missing, although that site has gone on. {}",
                      run_.store().path_of(address_of(site).name()), advice_on_update_of(site)));
    if (run_.has_diverged(site, round_))
      throw RoundError(ExitStatus::kFailed,
                       fmt::format("{}, whose training has diverged.", describe({site})));
  }
  throw SitesAbsent(fmt::format("after {}, {}.", format_duration(waited), describe(missing)));
}

std::string StoreExchange::advice_on_update_of(int site) const {
  return fmt::format(
      "Restore it from a copy of the store, or let site {} put it anew: delete what is left of it, "
      "and take that site back to a checkpoint before round {}.",
      site, round_);
}

std::string StoreExchange::describe(const Sites& missing) const {
  std::string text = fmt::format("round {} in {} ", round_, run_.store().place());
  if (missing.empty()) return text + "is still open";
  text += fmt::format("still waits for site{} {}", missing.size() > 1 ? "s" : "",
                      fmt::join(missing, ", "));
  for (const int site : missing) {
    if (!slots_[site].fault.empty()) text += "; " + slots_[site].fault;
  }
  return text;
}

void StoreExchange::conclude(Index round, const std::string& digest) {
  const Record own{{"round", round}, {"weights", digest}};
  const Record result =
      site_ == kOnlooker ? run_.read(kResultName).value_or(own) : run_.write(kResultName, own);
  if (result.value("weights", Record()) != own["weights"])
    throw RoundError(ExitStatus::kFailed,
                     fmt::format("the weights after round {} do not have the digest in {}.", round,
                                 run_.store().path_of(kResultName)));
}

Index StoreExchange::last_round() {
  const Record round = run_.read(kResultName).value_or(Record::object()).value("round", Record());
  return round.is_number_integer() ? round.get<Index>() : 0;
}

}  // namespace lockstep::outer
