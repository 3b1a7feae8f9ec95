#pragma once

#include <string>

namespace lockstep {

std::string version();

// Tells one compiled program from another.
std::string build_digest();

}  // namespace lockstep
