#pragma once

#include "io/file.h"
#include "ops/base/trace.h"
#include "src/job/job.h"

namespace lockstep {

// Every trace starts so.
constexpr std::string_view kTraceStart =
    "{\"traceEvents\":[\n{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":0";

// Every rank calls it. The leader writes all ranks' spans in Chrome's trace format, on its own
// clock, and prints where the time went.
void report_trace(const Job& job, Trace& trace, const io::Path& path);

}  // namespace lockstep
