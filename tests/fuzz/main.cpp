// libFuzzer's entry points. FUZZ_TARGET names the parser, whose seeds go to the first folder given.
#include <algorithm>
#include <cstdlib>

#include "io/file.h"
#include "ops/base/text.h"
#include "tests/fuzz/targets.h"

namespace {

const lockstep::test::FuzzTarget& target() {
  static const auto all = lockstep::test::fuzz_targets();
  const char* name = std::getenv("FUZZ_TARGET");
  const auto found =
      std::ranges::find(all, name != nullptr ? name : "", &lockstep::test::FuzzTarget::name);
  if (found == all.end())
    lockstep::refuse_name(name != nullptr ? name : "", lockstep::names_in(all));
  return *found;
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  int number = 0;
  for (const std::string& seed : target().seeds) {
    if (*count > 1 && std::filesystem::is_directory((*arguments)[1]))
      lockstep::io::replace_file(lockstep::io::Path((*arguments)[1]) / std::to_string(++number),
                                 seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* input, size_t size) {
  static const auto take = target().take;
  take({input, size});
  return 0;
}
