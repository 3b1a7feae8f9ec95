#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/base/types.h"

namespace lockstep::io {

// What the user's flags say about a CSV file. 0 or empty means "detect it".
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

// Detects the dialect from a file's start, cut anywhere unless `is_whole`. Refuses ambiguity.
CsvDialect find_dialect(const std::string& file, std::string_view start, bool is_whole,
                        const CsvHints& hints);

}  // namespace lockstep::io
