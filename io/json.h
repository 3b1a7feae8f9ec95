#pragma once

#include <nlohmann/json.hpp>

#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {

// The most values in a JSON file. Each takes up to a hundred bytes once it is parsed.
constexpr Index kMostJsonValues = Index{1} << 22;

// Refuses nesting that could exhaust the stack, and more values than `most`.
void check_json_limits(std::string_view text, Index most = kMostJsonValues);

// Parses JSON as Python writes it: NaN and Infinity become null, and half a surrogate pair U+FFFD.
nlohmann::json parse_python_json(std::string_view text, bool throws = true);

// Parses the object in a user's file. A refusal names the file.
nlohmann::json parse_json_object(std::string_view text, const std::string& name);

// Returns what `read` does, and blames the file for whatever it throws.
template <class Read>
auto blaming(const std::string& name, const Read& read) {
  try {
    return read();
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();  // It starts with a number in brackets.
    refuse("{} is damaged: {}.", name, printable(trim(what.substr(what.find(']') + 1))));
  } catch (const Error& error) {
    refuse("{}: {}", name, error.what());
  }
}

// The value of a key, or null if there is none.
inline const nlohmann::json& member(const nlohmann::json& object, const char* key) {
  static const nlohmann::json none;
  return object.contains(key) ? object[key] : none;
}

}  // namespace lockstep::io
