#include "io/csv_records.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/predicate.hpp>
#include <charconv>
#include <cmath>
#include <utility>

#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr size_t kLongestRow = size_t{16} << 20;

bool is_one_of(std::initializer_list<std::string_view> words, std::string_view cell) {
  return std::ranges::any_of(words, [&](std::string_view word) {
    return word.size() == cell.size() && boost::iequals(word, cell, std::locale::classic());
  });
}

}  // namespace

CsvRecords::CsvRecords(std::string name, char delimiter, std::function<std::string()> more)
    : name_(std::move(name)), delimiter_(delimiter), more_(std::move(more)) {}

bool CsvRecords::next(Cells& cells) {
  while (!ended_ || position_ < buffer_.size()) {
    line_ = next_line_;
    if (parse_row(cells)) {
      if (!std::ranges::all_of(cells, &std::string_view::empty)) return true;
      continue;
    }
    buffer_.erase(0, std::exchange(position_, 0));
    if (buffer_.size() > kLongestRow) {
      refuse("{} line {}: the row is longer than the limit of {}. A quote may not be closed.",
             name_, line_, format_bytes(kLongestRow));
    }
    const std::string piece = more_();
    ended_ = piece.empty();
    buffer_ += piece;
  }
  return false;
}

const char* CsvRecords::skip_spaces(const char* at) const {
  while (*at == ' ' || (*at == '\t' && delimiter_ != '\t')) ++at;
  return at;
}

// The buffer's only zero byte is the one after its end.
bool CsvRecords::parse_row(Cells& cells) {
  cells.clear();
  unescaped_.clear();
  Index breaks = 1;
  const char delimiter = delimiter_;
  const char* at = buffer_.c_str() + position_;
  for (;; ++at) {
    at = skip_spaces(at);
    if (*at == '"') {
      at = parse_quoted(at + 1, cells, breaks);
    } else {
      const char* begin = at;
      while (*at != delimiter &&
             (static_cast<unsigned char>(*at) > '\r' ||
              (*at != '\n' && *at != '\r' && *at != 0 && (*at != '\t' || delimiter != ' '))))
        ++at;
      const char* end = at;
      while (end > begin && (end[-1] == ' ' || end[-1] == '\t')) --end;
      cells.emplace_back(begin, end - begin);
    }
    if (delimiter == ' ') {  // Any run of spaces and tabs parts two cells.
      at = skip_spaces(at);
      if (*at == '\n' || *at == '\r' || *at == 0) break;
      --at;
    } else if (*at != delimiter) {
      break;
    }
    if (cells.size() == kMostColumns)
      refuse("{} line {} has more than the limit of {} columns.", name_, line_,
             with_commas(kMostColumns));
  }
  if (!ended_ && (*at == 0 || (*at == '\r' && at[1] == 0))) return false;
  position_ = at - buffer_.c_str() + (*at == 0 ? 0 : *at == '\r' && at[1] == '\n' ? 2 : 1);
  next_line_ += breaks;
  return true;
}

const char* CsvRecords::parse_quoted(const char* at, Cells& cells, Index& breaks) {
  const char* begin = at;
  bool is_plain = true;
  for (; *at != 0 && (*at != '"' || at[1] == '"'); at += *at == '"' ? 2 : 1) {
    is_plain &= *at != '"' && *at != '\r';
    if (*at == '\n' || (*at == '\r' && at[1] != '\n')) ++breaks;
  }
  if (*at == 0 && ended_) refuse("{} line {}: a quote is never closed.", name_, line_);
  if (*at == 0) return at;
  std::string_view cell(begin, at - begin);
  if (!is_plain) {
    std::string& text = unescaped_.emplace_back();
    for (size_t i = 0; i < cell.size(); ++i) {
      if (cell[i] == '"' || cell.substr(i).starts_with("\r\n")) ++i;
      text += cell[i] == '\r' ? '\n' : cell[i];
    }
    cell = text;
  }
  cells.push_back(trim(cell));
  at = skip_spaces(at + 1);
  const bool is_parted = delimiter_ == ' ' ? at[-1] != '"' : *at == delimiter_;
  if (!is_parted && *at != '\n' && *at != '\r' && *at != 0) {
    refuse(
        "{} line {}, column {}: text follows a closing quote. Inside quotes, a quote is written "
        "twice.",
        name_, line_, cells.size());
  }
  return at;
}

std::optional<double> number_in(std::string_view cell, char decimal) {
  std::array<char, 64> utf8;
  if (cell.size() > 1 && cell[0] == '+' && cell[1] != '-') cell.remove_prefix(1);
  if (decimal == ',') {
    if (cell.size() > utf8.size()) return {};
    std::ranges::transform(cell, utf8.begin(), [](char c) {
      return c == ',' ? '.' : c == '.' ? ',' : c;
    });
    cell = {utf8.data(), cell.size()};
  }
  double value = 0;
  const char* end = cell.data() + cell.size();
  const auto parsed = std::from_chars(cell.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || !std::isfinite(value)) return {};
  return value;
}

bool is_missing_number(std::string_view cell) {
  return is_one_of({"", "na", "n/a", "nan", "null", "none", "#n/a", "?", "<na>", "nat", "-nan",
                    "\\n", "#div/0!", "#value!", "#num!", "#null!", "#ref!"},
                   cell);
}

bool is_missing_class(std::string_view cell) {
  return is_missing_number(cell) && !is_one_of({"none"}, cell);
}

}  // namespace lockstep::io
