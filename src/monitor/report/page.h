#pragma once

#include "src/monitor/report/history.h"

namespace lockstep::report {

// Returns a self-contained HTML page with no scripts.
std::string page_of(const std::vector<History>& runs);

}  // namespace lockstep::report
