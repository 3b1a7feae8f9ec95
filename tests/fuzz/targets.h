#pragma once

#include <string>
#include <vector>

#include "ops/base/types.h"

namespace lockstep::test {

struct FuzzTarget {
  std::string name;
  // Returns whether the input was accepted. A refusal is the only failure that it may meet: it
  // throws on any other, and where what was read does not hold together.
  bool (*take)(std::string_view input);
  std::vector<std::string> seeds;
};

std::vector<FuzzTarget> fuzz_targets();

}  // namespace lockstep::test
