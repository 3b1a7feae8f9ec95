#pragma once

#include "src/monitor/report/history.h"

namespace lockstep::report {

// Every report starts so.
constexpr std::string_view kPageStart = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>Lockstep report</title>)";

// Returns a self-contained HTML page with no scripts.
std::string page_of(const std::vector<History>& runs);

}  // namespace lockstep::report
