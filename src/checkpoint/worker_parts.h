#pragma once

#include "io/checkpoint.h"
#include "src/job/job.h"
#include "src/sync/worker.h"

// Under local steps, each worker's first rank writes that worker's state to a file of its own, and
// reads it back. A checkpoint lists the files' digests. Every rank calls the functions with a job.
namespace lockstep {

constexpr std::string_view kWorkerKind = "worker";

// Relative to the checkpoint's folder.
io::Path part_name(Index step, int worker, const std::string& digest);

// Returns each worker's digest, once all parts are on disk. A worker that has not started has none.
std::vector<std::string> save_parts(const Job& job, const std::vector<WorkerState>& states,
                                    int workers, const StateDict& all, Stream& stream,
                                    const io::Path& folder, Index step);

// Removes the parts of steps before `step` that are not `kept`.
void remove_old_parts(const io::Path& folder, Index step, const std::vector<Index>& kept);

// Looks in each of the folders. Returns notes on the workers whose part could not be had.
std::vector<std::string> load_parts(const Job& job, const std::vector<WorkerState>& states,
                                    int workers, const std::function<StateDict()>& list,
                                    Stream& stream, const std::vector<io::Path>& folders,
                                    Index step, const std::vector<std::string>& digests);

}  // namespace lockstep
