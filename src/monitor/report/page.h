#pragma once

#include "src/monitor/report/history.h"

namespace lockstep::report {

// HTML with no scripts, which loads nothing.
std::string page_of(const std::vector<History>& runs);

}  // namespace lockstep::report
