#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ops/base/types.h"

// Words for messages, and the tables that tie names to enumerations.
namespace lockstep {

std::string with_commas(Index number);                      // 1,863,690
std::string count_of(Index number, std::string_view noun);  // 1 rank, 2 ranks
std::string format_bytes(double bytes);                     // 7.1 MiB
std::string format_score(double value);       // To four digits, or to the unit if that is finer.
std::string format_duration(double seconds);  // 3m 05s
std::string format_shape(std::span<const Index> shape);  // [28, 28]
std::string join(std::span<const std::string> parts, std::string_view separator);
std::string_view trim(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);

// Shortened and without control characters: for text that comes out of a file.
std::string printable(std::string_view text);

// The text of the C library's last error.
std::string last_system_error();

size_t edit_distance(std::string_view from, std::string_view to);  // Whatever their case.
std::string nearest_name(std::string_view word, std::span<const std::string> names);

template <class T>
struct Named {
  std::string_view name;
  T value;
};

template <class Table>
std::vector<std::string> names_in(const Table& table) {
  std::vector<std::string> names;
  names.reserve(std::size(table));
  for (const auto& entry : table) names.emplace_back(entry.name);
  return names;
}

template <class Table, class T>
std::string_view name_in(const Table& table, T value) {
  for (const auto& entry : table) {
    if (entry.value == value) return entry.name;
  }
  return "unknown";
}

[[noreturn]] void refuse_name(std::string_view word, std::span<const std::string> names);

template <class Table>
auto value_in(const Table& table, std::string_view name) {
  for (const auto& entry : table) {
    if (entry.name == name) return entry.value;
  }
  refuse_name(name, names_in(table));
}

}  // namespace lockstep
