#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ops/base/types.h"

namespace lockstep::io {

constexpr size_t kMostColumns = size_t{1} << 18;

using Cells = std::vector<std::string_view>;

// Cuts text into rows of cells, as RFC 4180 does, with any line ends and with spaces around cells.
class CsvRecords {
 public:
  // `more` returns the next chunk of the text, which has no zero byte, or an empty string at its
  // end.
  CsvRecords(std::string name, char delimiter, std::function<std::string()> more);

  // Skips rows whose cells are all empty. The cells are valid until the next call.
  bool next(Cells& cells);
  Index line() const { return line_; }  // The line on which the last row began.

 private:
  bool parse_row(Cells& cells);  // False if the row may continue in the next chunk.
  const char* parse_quoted(const char* at, Cells& cells, Index& breaks);
  const char* skip_spaces(const char* at) const;

  std::string name_;
  char delimiter_;
  std::function<std::string()> more_;
  std::string buffer_;
  size_t position_ = 0;
  bool ended_ = false;
  Index line_ = 0;
  Index next_line_ = 1;
  std::deque<std::string> unescaped_;
};

// Parses a finite number, written without thousands separators.
std::optional<double> number_in(std::string_view cell, char decimal);

// Whether the cell is empty or marks a missing number, as NA and null do.
bool is_missing_number(std::string_view cell);
// The same words among classes, where "none" is an ordinary name.
bool is_missing_class(std::string_view cell);

}  // namespace lockstep::io
