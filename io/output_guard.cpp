#include "io/output_guard.h"

#include <algorithm>

#include "io/checkpoint.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

bool belongs_to_a_run(const Path& folder, const std::string& name) {
  constexpr std::array kNames{"latest.h5",   "best.h5", "metrics.jsonl", "summary.json",
                              "starts.json", ".lease",  "held-out.txt"};
  std::error_code ignored;
  return (std::ranges::count(kNames, name) > 0 ||
          (name.starts_with("checkpoint-") && name.ends_with(".h5"))) &&
         (exists(folder / "metrics.jsonl", ignored) || exists(folder / ".lease", ignored));
}

}  // namespace

OutputKind OutputKind::starting_with(std::string_view name, std::string_view start) {
  return {name, [start](const Path& path) { return start_of(path, std::ssize(start)) == start; }};
}

OutputKind OutputKind::checkpoint(std::string_view name, std::string_view kind) {
  return {name, [kind](const Path& path) { return checkpoint_kind(path) == kind; }};
}

void check_replaceable(std::string_view flag, const Path& path, const OutputKind& kind) {
  std::error_code ignored;
  if (!exists(path, ignored)) return;
  if (!is_regular_file(path, ignored))
    refuse("{}: cannot write {}: it is not a plain file.", flag, path.string());
  if (file_size(path, ignored) == 0 || kind.recognizes(path)) return;
  refuse(
      "{} would overwrite {}, which is not {} from Lockstep. Choose another name, or move it away.",
      flag, path.string(), kind.name);
}

void check_output(std::string_view flag, const Path& path, const OutputKind& kind,
                  const std::vector<Path>& inputs) {
  if (path.empty()) refuse("{} is needed.", flag);
  std::error_code ignored;
  for (const Path& input : inputs) {
    if (equivalent(path, input, ignored) || input.string().starts_with(path.string() + ":"))
      refuse("{} would overwrite the input {}. Choose another name.", flag, input.string());
  }
  const Path folder = absolute(path).parent_path();
  if (belongs_to_a_run(folder, path.filename()))
    refuse("{}: {} belongs to the run in that folder. Choose another name.", flag, path.string());
  check_replaceable(flag, path, kind);
  if (!can_write_in(folder))
    refuse("{}: cannot write {}: {}.", flag, path.string(), last_system_error());
}

}  // namespace lockstep::io
