#pragma once

#include "src/checkpoint/saved_run.h"
#include "src/job/job.h"
#include "src/sync/rounds.h"
#include "src/train/sampler.h"

namespace lockstep {

// The texts of a checkpoint of the run's model, which `replay` needs.
constexpr const char* kStoredModel = "model.json";
// The name under which a store has the digest of the weights of --init.
constexpr const char* kStoredInit = "the digest of --init";

// Every rank calls it. The sampler must outlive the result, which is empty for a job that is no
// site.
SiteEntry entry_of_site(const Job& job, const TrainSettings& settings, const SavedRun& run,
                        const Sampler& sampler, Index last_step);

}  // namespace lockstep
