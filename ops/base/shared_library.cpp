#include "ops/base/shared_library.h"

#include <dlfcn.h>

#include "ops/base/error.h"

namespace lockstep {

SharedLibrary::SharedLibrary(const std::string& name, const std::string& folder)
    : name_(name), handle_(dlopen(name.c_str(), RTLD_NOW)) {
  if (handle_ != nullptr) return;
  const std::string reason = dlerror();
  if (!folder.empty()) handle_ = dlopen((folder + "/" + name).c_str(), RTLD_NOW);
  if (handle_ == nullptr) fail("cannot load {}. Add its folder to LD_LIBRARY_PATH.", reason);
}

void* SharedLibrary::address_of(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) fail("{} is too old: it has no {}.", name_, symbol);
  return address;
}

}  // namespace lockstep
