#include "io/csv_dialect.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "io/csv_records.h"
#include "io/encoding.h"
#include "io/id_columns.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr size_t kMostTitleRows = 30;
constexpr size_t kEnoughCells = size_t{1} << 17;

using Row = std::vector<std::string>;

bool is_number(std::string_view cell) { return number_in(cell, '.') || number_in(cell, ','); }

// Matches formatted numbers such as $1,200.50 or 12 %, so that they are not taken for text.
bool is_dressed_number(std::string_view cell) {
  return cell.find_first_of("0123456789") != std::string_view::npos &&
         cell.find_first_not_of("0123456789.,' $%()\xe2\x82\xac\xc2\xa3\xa0\x80\xaf\x88\x92",
                                cell.starts_with('-') ? 1 : 0) == std::string_view::npos;
}

// The first rows, as one delimiter cuts them.
struct Reading {
  Reading(const std::string& file, std::string_view start, bool is_whole, char chosen,
          const std::set<std::string>& expected)
      : delimiter(chosen) {
    const std::string_view text = start;
    bool ran_out = false;
    CsvRecords records(file, delimiter, [&] {
      ran_out = start.empty();
      return std::string(std::exchange(start, {}));
    });
    Cells cells;
    try {
      for (size_t count = 0; (count < kEnoughCells || rows.size() < 4) && records.next(cells) &&
                             (is_whole || !ran_out);
           count += cells.size()) {
        rows.emplace_back(
            cells.begin() + (delimiter == ' ' && cells[0] == "#" && cells.size() > 1 ? 1 : 0),
            cells.end());
        lines.push_back(records.line());
      }
    } catch (const Error& error) {
      if (rows.empty() && cells.size() == kMostColumns) throw;
      if (is_whole || !ran_out) complaint = error.what();
    }
    find_width();
    for (size_t row = 0; row < std::min(rows.size(), kMostTitleRows) && !named_row; ++row) {
      if (names_one_of(rows[row], expected) && (rows[row].size() > 1 || width == 1) &&
          !is_title(rows[row]))
        named_row = row;
    }
    if (named_row && has_row_names(*named_row, text))
      rows[*named_row].insert(rows[*named_row].begin(), "");
  }

  // R's write.table gives the column of row names no cell in its header. Unquoted decimal commas or
  // a delimiter at the end of each row also leave a header short.
  bool has_row_names(size_t header, std::string_view text) const {
    const std::span below = std::span(rows).subspan(header + 1);
    if (rows[header].size() + 1 != width || below.empty() ||
        std::ranges::all_of(below, [](const Row& row) { return row.back().empty(); }))
      return false;
    const auto is_quoted = [&](const Row& row) {
      return text.find('"' + row[0] + '"' + delimiter) != std::string_view::npos;
    };
    const auto skips = [](const Row& row, const Row& next) {
      return number_in(next[0], '.') != number_in(row[0], '.').value_or(NAN) + 1;
    };
    const bool counts = below.size() > 3 && std::ranges::adjacent_find(below, skips) == below.end();
    std::set<std::string_view> seen;
    return (delimiter != ',' || counts || is_quoted(rows[header]) || is_quoted(below[0]) ||
            !is_number(below[0][0])) &&
           std::ranges::all_of(below, [&](const Row& row) { return seen.insert(row[0]).second; });
  }

  void find_width() {
    std::map<size_t, size_t> widths;
    double numbers = 0;
    double cells = 1e-9;
    for (const Row& row : rows) {
      if (++widths[row.size()] >= widths[width]) width = row.size();
      numbers += static_cast<double>(std::ranges::count_if(row, is_number));
      cells += static_cast<double>(row.size());
    }
    share_of_numbers = numbers / cells;
  }

  static bool names_one_of(const Row& row, const std::set<std::string>& expected) {
    constexpr size_t kLongestName = 4096;  // With the wrong delimiter, a whole line is one cell.
    return std::ranges::any_of(row, [&](const std::string& cell) {
      return cell.size() <= kLongestName && !is_number(cell) &&
             expected.contains(folded(uncommented(cell)));
    });
  }

  // Spreadsheets pad a title with empty cells.
  bool is_title(const Row& row) const {
    return width > 1 && !is_number(row[0]) &&
           std::all_of(row.begin() + 1, row.end(),
                       [](const std::string& cell) { return cell.empty(); });
  }

  auto rank() const {
    return std::tuple(named_row && rows[*named_row].size() == width, width > 1,
                      named_row.has_value(), complaint.empty(), share_of_numbers);
  }

  char delimiter;
  std::vector<Row> rows;
  std::vector<Index> lines;
  std::string complaint;
  size_t width = 0;  // The commonest number of cells in a row.
  std::optional<size_t> named_row;
  double share_of_numbers = 0;
};

Reading best_reading(const std::string& file, std::string_view start, bool is_whole,
                     const CsvHints& hints) {
  std::set<std::string> expected;
  for (const std::string& name : hints.expected) expected.insert(folded(uncommented(name)));
  std::vector<Reading> readings;
  for (const char delimiter : hints.delimiter != 0 ? std::string{hints.delimiter} : ",;\t")
    readings.emplace_back(file, start, is_whole, delimiter, expected);
  // These two are common inside cells, so they count only if nothing else makes columns.
  for (const char delimiter : hints.delimiter != 0 ? "" : std::string("| ")) {
    if (std::ranges::none_of(readings, [](const Reading& reading) {
          return reading.width > 1 || std::get<0>(reading.rank());
        }))
      readings.emplace_back(file, start, is_whole, delimiter, expected);
  }
  std::ranges::stable_sort(readings, std::greater<>(), &Reading::rank);
  Reading& best = readings.front();
  if (!best.complaint.empty()) refuse("{}", best.complaint);
  if (best.rows.empty())
    refuse("{} holds no rows{}.", file,
           is_whole ? "" : " that end within the limit of its first megabytes");
  if (readings.size() > 1 && best.width > 1 && readings[1].rank() == best.rank())
    refuse(
        "{} is ambiguous: more than one of comma, semicolon and tab could part its columns. Give "
        "--delimiter.",
        file);
  return std::move(best);
}

// Whether the mark could be a thousands separator.
bool may_group(std::string_view cell, char mark) {
  if (cell.starts_with('-')) cell.remove_prefix(1);
  const size_t offset = cell.find(mark);
  return offset >= 1 && offset <= 3 && cell[0] != '0' && cell.size() == offset + 4 &&
         cell.find_first_of("eE") == std::string_view::npos;
}

char find_decimal(const std::string& file, const Reading& reading, size_t first_row) {
  struct Evidence {
    std::string example;
    Index count = 0;
    bool is_clear = false;
  };
  std::map<char, Evidence> of;
  for (size_t row = first_row; row < reading.rows.size(); ++row) {
    for (const std::string& cell : reading.rows[row]) {
      for (const char mark : {'.', ','}) {
        if (cell.find(mark) == std::string::npos || !number_in(cell, mark)) continue;
        if (of[mark].count++ == 0)
          of[mark].example = fmt::format(R"("{}" in line {})", cell, reading.lines[row]);
        of[mark].is_clear |= !may_group(cell, mark);
      }
    }
  }
  // If both marks occur, a cell with the rarer one is refused later, if its column is used.
  const char mark = of[','].count > of['.'].count ? ',' : '.';
  if (of[mark].count > 0 && !of[mark].is_clear && (mark == ',' || reading.delimiter == ';')) {
    refuse(
        "{} is ambiguous: {} may have decimals or a thousands separator. Give --decimal {}, or "
        "save it without separators.",
        file, of[mark].example, mark == ',' ? "comma" : "point");
  }
  return mark;
}

// The majority of cells decides. A few words among numbers are typos, and are refused later.
std::vector<bool> numeric_columns(const Reading& reading, size_t first_row) {
  std::vector<Index> lead(reading.width);
  for (size_t row = first_row; row < reading.rows.size(); ++row) {
    for (size_t column = 0; column < std::min(reading.width, reading.rows[row].size()); ++column) {
      const std::string& cell = reading.rows[row][column];
      if (is_number(cell) || is_dressed_number(cell)) {
        ++lead[column];
      } else if (!is_missing_number(cell)) {
        --lead[column];
      }
    }
  }
  std::vector<bool> numeric(lead.size());
  std::transform(lead.begin(), lead.end(), numeric.begin(), [](Index count) { return count >= 0; });
  return numeric;
}

// Nothing, unless nine in ten of the column's cells are dates.
std::optional<NumberFormat> date_format(const std::vector<std::string_view>& cells,
                                        DateOrder order) {
  Index lead_of_day_first = 0;
  size_t others = 0;
  std::string_view first;
  for (const std::string_view cell : cells) {
    const bool by_day = date_in(cell, DateOrder::kDayFirst).has_value();
    const bool by_month = date_in(cell, DateOrder::kMonthFirst).has_value();
    if (!by_day && !by_month && ++others > cells.size() / 10) return {};
    if ((by_day || by_month) && first.empty()) first = cell;
    lead_of_day_first += Index{by_day} - Index{by_month};
  }
  if (first.empty()) return {};
  if (order == DateOrder::kUnknown && lead_of_day_first != 0)
    order = lead_of_day_first > 0 ? DateOrder::kDayFirst : DateOrder::kMonthFirst;
  return NumberFormat{true, order, date_in(first, order).value_or(0)};
}

// A column gets an origin if fp32 would keep fewer than 12 bits of the range of its first values.
double origin_of(const std::vector<std::string_view>& cells, char decimal) {
  constexpr size_t kEnough = 256;
  std::vector<double> values;
  for (size_t i = 0; i < std::min(cells.size(), kEnough); ++i) {
    if (const std::optional<double> value = number_in(cells[i], decimal)) values.push_back(*value);
  }
  if (values.empty()) return 0;
  const auto [least, most] = std::ranges::minmax(values);
  return std::abs(values[0]) > 4096 * (most > least ? most - least : 1) ? values[0] : 0;
}

void find_formats(const Reading& reading, size_t first_row, const CsvHints& hints,
                  CsvDialect& dialect) {
  dialect.formats.resize(reading.width);
  dialect.is_id.resize(reading.width);
  for (size_t column = 0; column < reading.width; ++column) {
    std::vector<std::string_view> cells;
    for (size_t row = first_row; row < reading.rows.size(); ++row) {
      if (column < reading.rows[row].size() && !is_missing_number(reading.rows[row][column]))
        cells.emplace_back(reading.rows[row][column]);
    }
    const bool has_numbers = cells.empty() || is_number(cells.front());
    const std::optional<NumberFormat> dates =
        has_numbers ? std::nullopt : date_format(cells, hints.dates);
    dialect.formats[column] =
        dates.value_or(NumberFormat{.origin = origin_of(cells, dialect.decimal)});
    if (dates) dialect.is_numeric[column] = true;
    dialect.is_id[column] = !dates && looks_like_id(dialect.names[column], cells,
                                                    dialect.is_numeric[column], dialect.decimal);
  }
}

void name_columns(const Row& top, CsvDialect& dialect) {
  std::set<std::string> taken;
  for (const std::string& cell : top) taken.insert(composed(cell));
  std::map<std::string, Index> counts;
  for (const std::string& cell : top) {
    const std::string own =
        dialect.has_header ? composed(cell) : std::to_string(dialect.names.size() + 1);
    std::string& name = dialect.names.emplace_back(own);
    if (own.empty() || counts[own]++ == 0) continue;
    dialect.repeated_names.insert(own);
    do name = fmt::format("{}.{}", own, counts[own]++ - 1);
    while (!taken.insert(name).second);
    --counts[own];
  }
}

bool is_header(const std::string& file, const Reading& reading, size_t first) {
  const Row& row = reading.rows[first];
  const std::vector<bool> numeric = numeric_columns(reading, first + 1);
  size_t words = 0;
  size_t numbers = 0;
  size_t counting = 0;  // pandas names columns 0, 1, 2.
  for (size_t column = 0; column < row.size(); ++column) {
    if (numeric[column] && !is_missing_number(row[column]))
      ++(is_number(row[column]) ? numbers : words);
    if (row[column] == std::to_string(column)) ++counting;
  }
  if (words > 0 && numbers == 0) return true;
  // Years or wavelengths may name the columns.
  const auto is_fraction = [](const std::string& cell) {
    return cell.find_first_of(".,") != std::string::npos;
  };
  const bool rises = row.size() > 2 && std::ranges::none_of(row, is_fraction) &&
                     std::ranges::adjacent_find(
                         row, std::greater_equal(),
                         [](const std::string& cell) { return number_in(cell, '.'); }) == row.end();
  const bool stands_out = rises && first + 1 < reading.rows.size() &&
                          std::ranges::all_of(reading.rows[first + 1], is_fraction);
  if (words == 0 && numbers > 0 && (counting < row.size() || row.size() == 1) && first == 0 &&
      !stands_out)
    return false;
  refuse("{} is ambiguous: line {} may be a header or a sample. Give --header yes or --header no.",
         file, reading.lines[first]);
}

}  // namespace

CsvDialect find_dialect(const std::string& file, std::string_view start, bool is_whole,
                        const CsvHints& hints) {
  const Reading reading = best_reading(file, start, is_whole, hints);
  size_t first = reading.named_row.value_or(0);
  while (!reading.named_row && first + 1 < std::min(reading.rows.size(), kMostTitleRows) &&
         (reading.rows[first].size() != reading.width || reading.is_title(reading.rows[first])) &&
         !is_number(reading.rows[first][0])) {
    ++first;
  }
  const Row& top = reading.rows[first];
  if (top.size() != reading.width) {
    refuse("{} line {} has {}, and most lines have {}.{}", file, reading.lines[first],
           count_of(std::ssize(top), "cell"), reading.width,
           reading.delimiter == ',' && top.size() < reading.width
               ? " A comma inside a cell needs quotes."
               : "");
  }
  CsvDialect dialect{.delimiter = reading.delimiter, .title_rows = static_cast<Index>(first)};
  dialect.has_header =
      hints.header ? *hints.header : reading.named_row || is_header(file, reading, first);
  name_columns(top, dialect);
  if (dialect.has_header) ++first;
  dialect.decimal = hints.decimal != 0 ? hints.decimal : find_decimal(file, reading, first);
  dialect.is_numeric = numeric_columns(reading, first);
  find_formats(reading, first, hints, dialect);
  return dialect;
}

}  // namespace lockstep::io
