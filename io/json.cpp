#include "io/json.h"

namespace lockstep::io {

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
    nlohmann::json json = nlohmann::json::parse(text);
    if (!json.is_object()) refuse("it holds no JSON object.");
    return json;
  });
}

}  // namespace lockstep::io
