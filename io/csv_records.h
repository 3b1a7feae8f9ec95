#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ops/base/types.h"

namespace lockstep::io {

using Cells = std::vector<std::string_view>;

// Cuts text into rows of cells, as RFC 4180 does, with any line ends and with spaces around cells.
class CsvRecords {
 public:
  // `more` gives the next piece of the text, and nothing at its end.
  CsvRecords(std::string name, char delimiter, std::function<std::string()> more);

  // Skips rows whose cells are all empty. The cells are valid until the next call.
  bool next(Cells& cells);
  Index line() const { return line_; }  // Where the last row began.

 private:
  bool parse_row(Cells& cells);  // False if it may go on in the next piece.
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

// A finite number, as a spreadsheet writes it without thousands separators.
std::optional<double> number_in(std::string_view cell, char decimal);

// Empty, or one of the words that programs write for a number that is missing.
bool is_missing_number(std::string_view cell);

}  // namespace lockstep::io
