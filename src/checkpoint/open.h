#pragma once

#include "io/checkpoint.h"

// Every checkpoint is opened here, and comes out in today's format. No other code knows that there
// were earlier ones.
namespace lockstep {

io::Checkpoint open_checkpoint(const io::Path& path, io::ReadMode mode = io::ReadMode::kAll);

}  // namespace lockstep
