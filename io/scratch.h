#pragma once

#include "io/file.h"

namespace lockstep::io {

// Maps a temporary file in TMPDIR, whose first `bytes` are written by `unpack`. Processes of one
// host that ask for the same `identity` at the same time share one file. It goes when they end.
Mapping unpack_to_scratch(const std::string& name, const std::string& identity, Index bytes,
                          const std::function<void(Bytes)>& unpack);

}  // namespace lockstep::io
