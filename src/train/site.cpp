#include "src/train/site.h"

#include <random>

#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

// A site may choose these to suit its own hardware and files.
constexpr std::array kSitesOwnFlags{"site",      "shards",      "allreduce", "micro-batch",
                                    "precision", "valid-every", "encoding"};

// It is kept in --out before the store hears of it, so that a job that is killed before its first
// checkpoint still counts as the same.
std::string identity_in(const io::Path& folder) {
  constexpr Index kLength = 16;
  const io::Path path = folder / ".site";
  if (std::string kept = io::start_of(path, kLength); std::ssize(kept) == kLength) return kept;
  std::random_device random;
  std::string identity = fmt::format("{:08x}{:08x}", random(), random());
  io::replace_file(path, identity);
  return identity;
}

outer::Record model_record(SavedModel model) {
  for (const char* flag : {"site", "shards", "micro-batch"}) model.settings[flag] = "";
  io::Checkpoint checkpoint;
  model.write_to(checkpoint);
  return {{"format", io::kNewestFormat}, {"texts", checkpoint.texts}};
}

}  // namespace

SiteEntry entry_of_site(const Job& job, const TrainSettings& settings, const SavedRun& run,
                        const Sampler& sampler, Index last_step) {
  SiteEntry entry;
  if (!settings.exchange.local.sites.is_on()) return entry;
  for (const auto& [flag, value] : run.settings) {
    const bool is_own = std::ranges::count(kSitesOwnFlags, flag) > 0;
    if (!is_own && !value.empty()) entry.settings["--" + flag] = value;
  }
  for (const auto& [flag, digest] : run.digests) {
    if (flag == "init" || flag.starts_with("train"))
      entry.settings["the digest of --" + flag] = digest;
  }
  entry.settings["the number of samples to train on"] = std::to_string(run.train_samples);
  const bool is_new = run.site.run.empty();
  run_on_leader(job, [&] {
    if (is_new && !settings.allows_change("site"))
      entry.identity = identity_in(settings.output.folder);
  });
  entry.after_joining = [&run, is_new](outer::StoredRun& stored) {
    if (is_new && !stored.store().get(kStoredModel, 0))
      stored.store().put(kStoredModel, outer::seal(model_record(run)));
  };
  entry.samples_of = [&sampler, last_step, every = settings.exchange.local.every](int site,
                                                                                  Index round) {
    return sampler.samples_of_site(site, {(round - 1) * every, std::min(round * every, last_step)});
  };
  entry.note = [&job](const std::string& text) { note(job, text); };
  return entry;
}

}  // namespace lockstep
