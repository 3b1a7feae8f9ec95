#include "ops/base/shared_library.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "ops/base/error.h"

namespace lockstep::test {
namespace {

// An empty file cannot be loaded, and the loader's reason names the one that was chosen.
TEST(SharedLibrary, PrefersItsHomeToTheFolderOfTheBuild) {
  const std::filesystem::path root =
      std::filesystem::temp_directory_path() / fmt::format("lockstep-library-{}", getpid());
  const std::vector<std::filesystem::path> files{
      root / "home/lib/libpart.so.1", root / "home/lib/libwhole.so.1",
      root / "home/lib64/libwhole.so.1", root / "built/libwhole.so.1"};
  for (const auto& file : files) {
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file).close();
  }
  setenv("WHOLE_HOME", (root / "home").c_str(), 1);
  const auto load = [&] {
    return SharedLibrary("libwhole.so.1", root / "built", "WHOLE_HOME", {"libpart.so.1"});
  };
  const auto fails_with = [](const std::string& text) {
    return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
  };
  for (const auto& file : files) {
    EXPECT_THAT(load, fails_with("cannot load " + file.string()));
    std::filesystem::remove(file);
  }
  EXPECT_THAT(load, fails_with("it is now " + (root / "home").string()));
  unsetenv("WHOLE_HOME");
  EXPECT_THAT(load, fails_with("Set WHOLE_HOME to"));
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace lockstep::test
