#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/base/types.h"

namespace lockstep::io {

// What the user has said about a table. 0: nothing.
struct CsvHints {
  char delimiter = 0;
  char decimal = 0;
  std::optional<bool> header;
  std::vector<std::string> expected;  // Names that its header should have.
};

struct CsvDialect {
  char delimiter = ',';
  char decimal = '.';
  Index title_rows = 0;
  bool has_header = false;
  std::vector<std::string> names;  // Without a header: 1, 2 and so on.
  std::vector<bool> is_numeric;
};

// Goes by the start of a text, which `is_whole` or is cut off anywhere. Refuses what is ambiguous.
CsvDialect find_dialect(const std::string& file, std::string_view start, bool is_whole,
                        const CsvHints& hints);

}  // namespace lockstep::io
