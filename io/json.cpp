#include "io/json.h"

#include <algorithm>
#include <array>

namespace lockstep::io {
namespace {

// Whether the text starts with an escaped surrogate whose second hexadecimal digit is one of these.
bool starts_with_surrogate(std::string_view text, std::string_view digits) {
  return text.size() >= 6 && (text.starts_with("\\ud") || text.starts_with("\\uD")) &&
         digits.find(text[3]) != std::string_view::npos;
}

std::string as_standard_json(std::string_view text) {
  constexpr std::array<std::string_view, 3> kNotFinite{"NaN", "Infinity", "-Infinity"};
  constexpr std::string_view kHigh = "89abAB";
  constexpr std::string_view kLow = "cdefCDEF";
  std::string standard;
  for (bool in_string = false; !text.empty();) {
    const auto* word = std::ranges::find_if(
        kNotFinite, [&](std::string_view one) { return text.starts_with(one); });
    size_t length = text[0] == '\\' ? 2 : 1;
    if (!in_string && word != kNotFinite.end()) {
      standard += "null";
      length = word->size();
    } else if (starts_with_surrogate(text, kHigh) && starts_with_surrogate(text.substr(6), kLow)) {
      standard += text.substr(0, length = 12);
    } else if (starts_with_surrogate(text, kHigh) || starts_with_surrogate(text, kLow)) {
      standard += "\\ufffd";
      length = 6;
    } else {
      in_string ^= text[0] == '"';
      standard += text.substr(0, length);
    }
    text.remove_prefix(std::min(length, text.size()));
  }
  return standard;
}

}  // namespace

nlohmann::json parse_python_json(std::string_view text, bool throws) {
  nlohmann::json json = nlohmann::json::parse(text, nullptr, false);
  return json.is_discarded() ? nlohmann::json::parse(as_standard_json(text), nullptr, throws)
                             : json;
}

// The parser's own callback could count the levels, but it makes an array of objects quadratic.
void check_json_limits(std::string_view text, Index most) {
  constexpr int kDeepestJson = 64;
  int depth = 0;
  Index values = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      depth += text[i] == '[' || text[i] == '{' ? 1 : text[i] == ']' || text[i] == '}' ? -1 : 0;
      values += text[i] == ',' || text[i] == '[' || text[i] == '{' ? 1 : 0;
    }
    if (values > most) refuse("its JSON has more than the limit of {} values.", with_commas(most));
    if (depth > kDeepestJson)
      refuse("its JSON is nested beyond the limit of {} levels.", kDeepestJson);
  }
}

nlohmann::json parse_json_object(std::string_view text, const std::string& name) {
  return blaming(name, [&] {
    check_json_limits(text);
    nlohmann::json json = parse_python_json(text);
    if (!json.is_object()) refuse("it holds no JSON object.");
    return json;
  });
}

}  // namespace lockstep::io
