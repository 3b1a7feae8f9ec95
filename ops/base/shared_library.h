#pragma once

#include <string>
#include <vector>

namespace lockstep {

// A library that is loaded at run time, so that the program starts where it is missing. It stays
// loaded: GPU libraries keep threads of their own.
class SharedLibrary {
 public:
  // Takes the copy that the process already has, since two would clash. Otherwise it looks in lib/
  // and lib64/ under the value of `home_variable`, in LD_LIBRARY_PATH, in `folder`, and last where
  // the system does. Fails with the loader's reason.
  //
  // `parts` are files that the library opens by name. Those beside it are loaded first, in their
  // order, so that it cannot pick up those of another installation.
  explicit SharedLibrary(const std::string& name, const std::string& folder = "",
                         const std::string& home_variable = "",
                         const std::vector<std::string>& parts = {});

  template <class Function>
  Function* find(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }
  void* handle() const { return handle_; }  // As dlopen gave it.

 private:
  void* address_of(const char* symbol) const;

  std::string name_;
  void* handle_;
};

// Declares a member that points to the library's function of that name. Headers rename some
// functions by macro, which the second step lets happen first.
#define LOCKSTEP_IMPORT(library, function) LOCKSTEP_IMPORT_AS_NAMED(library, function)
// NOLINTBEGIN(bugprone-macro-parentheses): `function` is a name that is being declared.
#define LOCKSTEP_IMPORT_AS_NAMED(library, function) \
  decltype(&::function) function = (library).find<decltype(::function)>(#function)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace lockstep
