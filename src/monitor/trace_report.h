#pragma once

#include "io/file.h"
#include "ops/base/trace.h"
#include "src/job/job.h"

namespace lockstep {

// Every rank calls it. The leader writes all ranks' spans in Chrome's trace format, on its own
// clock, and prints where the time went.
void report_trace(const Job& job, Trace& trace, const io::Path& path);

}  // namespace lockstep
