#pragma once

#include <fmt/format.h>

#include <cstdio>

#include "io/encoding.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

// Messages quote names from users' files and folders. They are printed through these two, so that
// no name can steer a terminal.
namespace lockstep {

// Fails if the text cannot be written, as on a full disk.
template <class... Args>
void print_out(fmt::format_string<Args...> format, Args&&... args) {
  const std::string text = io::without_controls(fmt::format(format, std::forward<Args>(args)...));
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0)
    fail("cannot write to standard output: {}.", last_system_error());
}

template <class... Args>
void print_err(fmt::format_string<Args...> format, Args&&... args) {
  std::fputs(io::without_controls(fmt::format(format, std::forward<Args>(args)...)).c_str(),
             stderr);
}

}  // namespace lockstep
