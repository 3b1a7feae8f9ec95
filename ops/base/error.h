#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace lockstep {

enum class ExitStatus { kDone = 0, kFailed = 1, kBadInput = 2, kStopped = 75 };

class Error : public std::runtime_error {
 public:
  Error(ExitStatus status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  ExitStatus status() const { return status_; }

 private:
  ExitStatus status_;
};

// Something went wrong while running.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ExitStatus::kFailed, fmt::format(format, std::forward<Args>(args)...));
}

// The user's flags or files are at fault.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(ExitStatus::kBadInput, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace lockstep
