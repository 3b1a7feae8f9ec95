#include "collectives/outer/stored_run.h"

#include "ops/base/clock.h"
#include "ops/base/text.h"

namespace lockstep::outer {
namespace {

constexpr const char* kRunName = "run.json";

std::string claim_name(int site) { return fmt::format("sites/{}", site); }

std::string divergence_name(int site, Index round) {
  return fmt::format("rounds/{}/diverged-{}", round, site);
}

}  // namespace

void StoredRun::check_not_lasting(const std::string& name, const Unusable& fault, double since,
                                  const std::string& advice) const {
  constexpr double kLongestRewrite = 3;
  if (may_be_arriving(fault) || now() - since < kLongestRewrite) return;
  throw RoundError(ExitStatus::kFailed, fmt::format("{} {}, and was not applied. {}",
                                                    store_.path_of(name), fault.what(), advice));
}

std::optional<Record> StoredRun::read(const std::string& name) {
  for (const double started = now();; signals_.sleep(poll_interval(now() - started))) {
    const std::optional<std::string> object = store_.get(name, kLongestRecord);
    if (!object) return {};
    try {
      return unseal(*object);
    } catch (const Unusable& fault) {
      check_not_lasting(name, fault, started, "Restore it from a copy of the store.");
      if (fault.may_grow() && now() - started > wait_)
        throw Unreachable(fmt::format("{} {}, and the rest has not arrived in {}.",
                                      store_.path_of(name), fault.what(), format_duration(wait_)));
    }
  }
}

Record StoredRun::write(const std::string& name, const Record& record) {
  const std::string object = seal(record);
  if (store_.put(name, object)) return unseal(object);
  std::optional<Record> standing = read(name);
  if (!standing)
    refuse("{} exists, but cannot be read. Check the rights to it.", store_.path_of(name));
  return std::move(*standing);
}

RunDescription StoredRun::parse(const std::string& name, const Record& record) const {
  try {
    return RunDescription::from(record);
  } catch (const Unusable& fault) {
    refuse("{} {}.", store_.path_of(name), fault.what());
  }
}

void StoredRun::open() {
  const std::optional<Record> record = read(kRunName);
  if (!record)
    refuse("{} holds no run: it has no {}{}.", store_.place(), kRunName,
           is_s3(store_.place()) ? " that this key may read" : "");
  description_ = parse(kRunName, *record);
}

void StoredRun::check_agrees(const RunDescription& own, const RunDescription& other,
                             const std::string& whose) const {
  const std::vector<std::string> differences = own.differences_from(other);
  if (differences.empty()) return;
  refuse("this site does not agree with {} in {}: {}. {}", whose, store_.place(),
         lockstep::join(differences, "; "),
         whose == "the run" ? "Make them alike, or choose another store."
                            : "Make them alike, and start again with another store.");
}

void StoredRun::join(const RunDescription& own, const Entry& entry) {
  if (entry.site < 0 || entry.site >= own.rule.workers || own.rule.workers > kMostSites)
    refuse("there is no site {} among {}: they count from 0, and there may be up to {}.",
           entry.site, own.rule.workers, with_commas(kMostSites));
  if (own.min_sites < 1 || own.min_sites > own.rule.workers)
    refuse("a round cannot need {} of {}.", own.min_sites, count_of(own.rule.workers, "site"));
  if (!entry.resumes.empty()) store_.expect_objects();
  std::optional<Record> record = read(kRunName);
  if (!entry.resumes.empty() && (!record || (*record)["digest"] != entry.resumes))
    refuse("the checkpoint belongs to a run that is not in {}, whose {} is {}.", store_.place(),
           kRunName, record ? "another run's" : "missing");
  if (!record) record = write(kRunName, own.to_record());
  description_ = parse(kRunName, *record);
  check_agrees(own, description_, "the run");

  // The claim repeats the description, since each copy of a folder may have got its own run.json.
  const std::string name = claim_name(entry.site);
  std::optional<Record> claim = read(name);
  if (!claim) claim = write(name, {{"identity", entry.identity}, {"run", *record}});
  const bool is_taken = !entry.identity.empty() && (*claim)["identity"] != entry.identity;
  if (is_taken && store_.get(kResultName, 0))
    refuse("the run in {} is finished. Replay it for its model, or choose another store.",
           store_.place());
  if (is_taken)
    throw NumberInUse(ExitStatus::kBadInput, fmt::format("site {} of {} is in use by another job.",
                                                         entry.site, store_.place()));
  if (own.min_sites < own.rule.workers && store_.put(name, seal(*claim)))
    refuse(
        "the server of {} ignores If-None-Match, so sites could not agree on who is left out of a "
        "round. Let every round wait for all sites.",
        store_.place());
}

void StoredRun::tell_of_divergence(int site, Index round) {
  store_.put(divergence_name(site, round), "\n");
}

// A site may have put its update before it found out.
bool StoredRun::has_diverged(int site, Index round) {
  return store_.get(divergence_name(site, round), 0) ||
         store_.get(divergence_name(site, round - 1), 0);
}

void StoredRun::check_agrees_with(int site) {
  if (std::optional<Record> claim = read(claim_name(site)))
    check_agrees(description_, parse(claim_name(site), (*claim)["run"]),
                 fmt::format("site {}", site));
}

}  // namespace lockstep::outer
