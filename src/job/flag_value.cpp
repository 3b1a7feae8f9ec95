#include "src/job/flag_value.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "ops/base/error.h"

namespace lockstep::cli {
namespace {

template <class T>
std::optional<T> read_all(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::string required(const std::string& text) {
  if (text.empty()) refuse("it cannot be empty.");
  return text;
}

}  // namespace

Index parse_whole(std::string_view text, Index least, Index most) {
  const std::optional<Index> value = read_all<Index>(text);
  if (value && *value >= least && *value <= most) return *value;
  if (value ? *value < least : !read_all<double>(text)) {
    refuse(R"("{}" is not a whole number of {} or more.)", printable(text), least);
  }
  refuse(R"("{}" is not a whole number from {} to {}.)", printable(text), least, with_commas(most));
}

double parse_number(std::string_view text, Bounds bounds) {
  const std::optional<double> value = read_all<double>(text);
  if (!value || !std::isfinite(*value)) refuse(R"("{}" is not a number.)", printable(text));
  // Kernels work in fp32, where 0.999999999 is 1 and 1e-50 is 0.
  const double rounded = std::abs(*value) > bounds.high ? *value : static_cast<float>(*value);
  if (rounded < bounds.low ||
      (!bounds.takes_low && !std::isnormal(static_cast<float>(rounded - bounds.low)))) {
    refuse("{} must be {} {}.", text, bounds.takes_low ? "at least" : "above", bounds.low);
  }
  if (*value > bounds.high || (!bounds.takes_high && rounded == bounds.high)) {
    refuse("{} must be {} {}.", text, bounds.takes_high ? "at most" : "below", bounds.high);
  }
  return *value;
}

double parse_duration(std::string_view text) {
  constexpr std::array<Named<double>, 5> kUnits{
      {{"s", 1}, {"m", 60}, {"h", 3600}, {"d", 86400}, {"", 1}}};
  for (const auto& [unit, seconds] : kUnits) {
    if (!text.ends_with(unit)) continue;
    const std::optional<double> count = read_all<double>(text.substr(0, text.size() - unit.size()));
    if (count && *count > 0 && *count < 1e9) return *count * seconds;
  }
  refuse(R"("{}" is not a duration, such as 90, 90s, 30m or 12h.)", printable(text));
}

bool parse_boolean(std::string_view text) {
  if (text == "true" || text == "True" || text == "yes" || text == "on" || text == "1") return true;
  if (text == "false" || text == "False" || text == "no" || text == "off" || text == "0")
    return false;
  refuse(R"("{}" is neither true nor false.)", printable(text));
}

Value whole(Index& target, Index least, Index most, std::string placeholder) {
  return {std::move(placeholder),
          [=, &target](const std::string& text) { target = parse_whole(text, least, most); },
          [=, &target] { return target < least ? "" : std::to_string(target); }};
}

Value steps(Index& target, Index least) { return whole(target, least, kLargestCount, "STEPS"); }

Value number(double& target, Bounds bounds) {
  return {"X", [=, &target](const std::string& text) { target = parse_number(text, bounds); },
          [&] { return fmt::format("{}", target); }};
}

Value number(std::optional<double>& target, Bounds bounds) {
  return {"X", [=, &target](const std::string& text) { target = parse_number(text, bounds); },
          [&] { return target ? fmt::format("{}", *target) : ""; }};
}

Value one_of(std::string& target, const std::vector<std::string>& words) {
  return {join(words, "|"),
          [=, &target](const std::string& text) {
            if (std::ranges::count(words, text) == 0) refuse_name(text, words);
            target = text;
          },
          [&] { return target; }};
}

Value once(Value value) {
  value.is_single = true;
  return value;
}

Value duration(double& target) {
  return {"DURATION", [&](const std::string& text) { target = parse_duration(text); },
          [&] { return target > 0 ? fmt::format("{}s", target) : ""; }};
}

Value on_off(bool& target) {
  return {"", [&](const std::string& text) { target = parse_boolean(text); },
          [&] { return target ? "true" : ""; }};
}

Value text(std::string& target, std::string placeholder) {
  return {std::move(placeholder), [&](const std::string& given) { target = required(given); },
          [&] { return target; }};
}

Value path(io::Path& target, std::string placeholder) {
  return {.placeholder = std::move(placeholder),
          .parse = [&](const std::string& text) { target = required(text); },
          .show = [&] { return target.string(); },
          .is_path = true};
}

Value file_or_model_folder(io::Path& target) {
  Value value = path(target, "FILE_OR_FOLDER");
  value.takes_model_folder = true;
  return value;
}

Value samples(io::Path& target) {
  Value value = path(target);
  value.takes_pictures = true;
  return value;
}

Value list(std::vector<std::string>& target, std::string placeholder) {
  return {.placeholder = std::move(placeholder),
          .parse =
              [&](const std::string& text) {
                for (const std::string& item : split(text, ',')) {
                  target.push_back(required(std::string(trim(item))));
                }
              },
          .show = [&] { return join(target, ","); },
          .repeats = true};
}

}  // namespace lockstep::cli
