#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "io/dates.h"
#include "ops/base/types.h"

namespace lockstep::io {

// What the user's flags say about a CSV file. 0 or empty means "detect it".
struct CsvHints {
  char delimiter = 0;
  char decimal = 0;
  std::optional<bool> header;
  std::vector<std::string> expected;  // Names that its header should have.
  DateOrder dates = DateOrder::kUnknown;
  std::string encoding;
};

// How the cells of a column of numbers become fp32.
struct NumberFormat {
  bool is_date = false;
  DateOrder order = DateOrder::kUnknown;
  double origin = 0;  // Is subtracted first, where the differences between values would be lost.
};

struct CsvDialect {
  char delimiter = ',';
  char decimal = '.';
  Index title_rows = 0;
  bool has_header = false;
  // Without a header: 1, 2 and so on. A name that repeats gets .1, .2 and so on, as in pandas.
  std::vector<std::string> names;
  std::set<std::string> repeated_names;
  std::vector<bool> is_id;       // It tells rows apart, and says nothing about them.
  std::vector<bool> is_numeric;  // Dates count as numbers.
  std::vector<NumberFormat> formats;
};

// A column's name without the "# " that numpy.savetxt puts before a header.
inline std::string_view uncommented(std::string_view name) {
  return name.substr(name.starts_with("# ") ? 2 : 0);
}

// Detects the dialect from a file's start, cut anywhere unless `is_whole`. Refuses ambiguity.
CsvDialect find_dialect(const std::string& file, std::string_view start, bool is_whole,
                        const CsvHints& hints);

}  // namespace lockstep::io
