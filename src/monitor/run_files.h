#pragma once

#include "src/checkpoint/saved_json.h"

// Reads the JSON files of a run's folder, within limits of size and nesting.
namespace lockstep {

constexpr Index kLargestRunFile = Index{32} << 20;

// Null if there is no such file. Refuses one that is damaged.
Json read_run_file(const io::Path& path);

// Calls `take` with each line until it returns false. A last line without its end may be half
// written, and is left out.
void for_each_whole_line(const io::Path& path, const std::function<bool(std::string_view)>& take);

}  // namespace lockstep
