#pragma once

#include <vector>

#include "io/file.h"

// No command destroys what it did not write. Each passes its outputs through here before it works.
namespace lockstep::io {

struct OutputKind {
  std::string_view name;  // Such as "a trace".
  std::function<bool(const Path&)>
      recognizes;  // Whether Lockstep wrote this file as such an output.

  static OutputKind starting_with(std::string_view name, std::string_view start);
  static OutputKind checkpoint(std::string_view name, std::string_view kind);
};

// Refuses a path at which there is anything but an empty file or an earlier output of the kind.
void check_replaceable(std::string_view flag, const Path& path, const OutputKind& kind);

// Also refuses an input of the command, a name that a run keeps for itself, and a folder that
// cannot be written.
void check_output(std::string_view flag, const Path& path, const OutputKind& kind,
                  const std::vector<Path>& inputs = {});

}  // namespace lockstep::io
