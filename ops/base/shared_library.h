#pragma once

#include <string>

namespace lockstep {

// A library that is loaded at run time, so that the program starts where it is missing. It stays
// loaded: GPU libraries keep threads of their own.
class SharedLibrary {
 public:
  // Looks where the system does, and then in `folder`. Fails with the loader's reason.
  explicit SharedLibrary(const std::string& name, const std::string& folder = "");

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
