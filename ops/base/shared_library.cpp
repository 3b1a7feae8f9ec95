#include "ops/base/shared_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>

#include "ops/base/error.h"

namespace lockstep {
namespace {

std::string environment_value(const std::string& variable) {
  const char* value = std::getenv(variable.c_str());
  return value != nullptr ? value : "";
}

std::vector<std::string> folders_to_search(const std::string& home, const std::string& folder) {
  std::vector<std::string> folders;
  if (!home.empty()) folders = {home + "/lib", home + "/lib64"};
  std::istringstream path(environment_value("LD_LIBRARY_PATH"));
  for (std::string entry; std::getline(path, entry, ':');) folders.push_back(entry);
  folders.push_back(folder);
  std::erase(folders, "");
  return folders;
}

bool folder_has(const std::string& folder, const std::string& name) {
  return access((folder + "/" + name).c_str(), F_OK) == 0;
}

}  // namespace

SharedLibrary::SharedLibrary(const std::string& name, const std::string& folder,
                             const std::string& home_variable,
                             const std::vector<std::string>& parts)
    : name_(name), handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD)) {
  if (handle_ != nullptr) return;
  const std::string home = environment_value(home_variable);
  const auto load = [&](const std::string& path) {
    if (void* handle = dlopen(path.c_str(), RTLD_NOW)) return handle;
    const std::string reason = dlerror();
    if (home_variable.empty()) fail("cannot load {}. Add its folder to LD_LIBRARY_PATH.", reason);
    fail("cannot load {}. Set {} to the folder that has lib/{} or lib64/{}{}.", reason,
         home_variable, name, name, home.empty() ? "" : "; it is now " + home);
  };
  for (const std::string& candidate : folders_to_search(home, folder)) {
    if (!folder_has(candidate, name)) continue;
    for (const std::string& part : parts) {
      if (folder_has(candidate, part)) load(fmt::format("{}/{}", candidate, part));
    }
    handle_ = load(fmt::format("{}/{}", candidate, name));
    return;
  }
  handle_ = load(name);
}

void* SharedLibrary::address_of(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) fail("{} is too old: it has no {}.", name_, symbol);
  return address;
}

}  // namespace lockstep
