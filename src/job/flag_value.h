#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "io/file.h"
#include "ops/base/text.h"

// Turns text from the user into checked values. A refusal says what is wrong with the text, and
// leaves it to the caller to say where it stood.
namespace lockstep::cli {

struct Bounds {
  double low = 0;
  double high = 1e30;  // Whatever is accepted must fit in fp32.
  bool takes_low = true;
  bool takes_high = true;
};

constexpr Bounds kPositive{.takes_low = false};
constexpr Bounds kNotNegative{};
constexpr Bounds kBelowOne{.high = 1, .takes_high = false};

// Leaves room for sums and products with small numbers.
constexpr Index kLargestCount = Index{1} << 48;

Index parse_whole(std::string_view text, Index least, Index most = kLargestCount);
double parse_number(std::string_view text, Bounds bounds);
double parse_duration(std::string_view text);  // In seconds.
bool parse_boolean(std::string_view text);

// Ties a flag to the variable that takes its value.
struct Value {
  std::string placeholder;  // Empty for a switch.
  std::function<void(const std::string&)> parse;
  std::function<std::string()> show;  // One spelling for each value; empty for none.
  bool is_path = false;
  bool repeats = false;
  bool takes_model_folder = false;  // That of a Hugging Face model.
  bool takes_pictures = false;
  bool is_single = false;  // Giving it twice is refused, since people would mean both.
  bool is_store = false;   // A folder, or a URL.
  bool takes_safetensors = false;

  bool is_local_path(std::string_view text) const {
    return is_path && !(is_store && text.find("://") != std::string_view::npos);
  }
};

Value whole(Index& target, Index least, Index most = kLargestCount, std::string placeholder = "N");
Value steps(Index& target, Index least = 0);
Value number(double& target, Bounds bounds);
Value number(std::optional<double>& target, Bounds bounds);
Value duration(double& target);
Value on_off(bool& target);
Value text(std::string& target, std::string placeholder);
Value one_of(std::string& target, const std::vector<std::string>& words);  // Or none, at first.
Value once(Value value);
Value path(io::Path& target, std::string placeholder = "FILE");
Value file_or_model_folder(io::Path& target);
Value samples(io::Path& target);
Value list(std::vector<std::string>& target, std::string placeholder);

template <class Target, class Table>
Value choice(Target& target, const Table& table) {
  return {join(names_in(table), "|"),
          [&](const std::string& name) { target = value_in(table, name); },
          [&] { return std::string(name_in(table, target)); }};
}

}  // namespace lockstep::cli
