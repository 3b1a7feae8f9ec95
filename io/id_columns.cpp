#include "io/id_columns.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <set>

#include "io/encoding.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

// In lower case: "PassengerId" and "passenger_id" both give passenger and id.
std::vector<std::string> words_in(const std::string& name) {
  std::string spaced;
  for (unsigned char before = 0; const unsigned char letter : name) {
    if (std::isupper(letter) != 0 && std::islower(before) != 0) spaced += ' ';
    spaced += letter < 0x80 && std::isalnum(letter) == 0 ? ' ' : static_cast<char>(letter);
    before = letter;
  }
  return split(trim(folded(spaced)), ' ');
}

bool has_one_of(const std::vector<std::string>& words,
                std::initializer_list<std::string_view> list) {
  return std::ranges::find_first_of(words, list) != words.end();
}

}  // namespace

bool looks_like_id(const std::string& name, const Cells& cells, bool is_numeric, char decimal) {
  // So few values may well all differ, and so few different ones are categories.
  constexpr size_t kFewValues = 30;
  const std::vector<std::string> words = words_in(name);
  const bool is_named_so =
      has_one_of(words, {"id", "uid", "uuid", "rowid", "userid", "idx"}) || name.ends_with("ID") ||
      (words.size() == 1 && has_one_of(words, {"index", "key", "no", "nr", "record", "sample",
                                               "subject", "patient", "participant"})) ||
      name == "level_0";
  std::vector<double> numbers;
  for (const std::string_view cell :
       is_numeric ? std::span(cells) : std::span<const std::string_view>()) {
    const double number = numbers.emplace_back(number_in(cell, decimal).value_or(0.5));
    if (number != std::floor(number)) return false;
  }
  const size_t different = std::set(cells.begin(), cells.end()).size();
  const bool all_differ = different == cells.size() && different > 2;
  if (is_named_so) return all_differ || (is_numeric && different > kFewValues);
  if (!all_differ || different <= kFewValues) return false;
  if (!is_numeric) return true;
  const auto [least, most] = std::ranges::minmax(numbers);
  return most - least + 1 == static_cast<double>(different) &&
         !has_one_of(words, {"t", "time", "year", "month", "week", "day", "hour", "age", "temp",
                             "temperature", "dose", "depth", "angle"});
}

}  // namespace lockstep::io
