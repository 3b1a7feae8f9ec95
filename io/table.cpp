#include "io/table.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <unordered_map>
#include <utility>

#include "io/array.h"
#include "io/csv_records.h"
#include "ops/base/digest.h"
#include "ops/base/error.h"
#include "ops/base/machine.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr Index kPiece = Index{1} << 20;
constexpr Index kPageCells = Index{1} << 20;
constexpr size_t kLongestText = 1000;
constexpr float kEmpty = std::numeric_limits<float>::quiet_NaN();

bool is_missing(const ColumnRequest& column, std::string_view cell) {
  if (!column.is_text) return is_missing_number(cell);
  return column.has_missing_marks ? is_missing_class(cell) : cell.empty();
}

// Turns the cells of one column into four bytes each.
class ColumnReader {
 public:
  ColumnReader(const CsvFile& file, const CsvRecords& records, const ColumnRequest& request,
               std::vector<Table::Text>& texts)
      : file_(file),
        records_(records),
        request_(request),
        texts_(texts),
        decimal_(file.dialect().decimal) {}

  float read(const Cells& cells) {
    identity = 0;
    if (request_.index < 0) return kEmpty;
    const std::string_view cell = cells[request_.index];
    if (request_.is_text && is_missing(request_, cell)) return empty(cell);
    if (request_.is_text) {
      const float number = text(cell);
      identity = hashes_[static_cast<size_t>(number)];
      return number;
    }
    const NumberFormat& format = request_.format;
    const std::optional<double> number =
        format.is_date ? date_in(cell, format.order) : number_in(cell, decimal_);
    if (number &&
        std::abs(*number) + std::abs(format.origin) <= std::numeric_limits<float>::max()) {
      identity =
          1 + std::uint64_t{std::bit_cast<std::uint32_t>(static_cast<float>(*number) + 0.0F)};
      return static_cast<float>(*number - format.origin);
    }
    if (number) complain(cell, "is too large for fp32.");
    if (is_missing_number(cell)) return empty(cell);
    if (format.is_date && format.order == DateOrder::kUnknown &&
        date_in(cell, DateOrder::kDayFirst))
      complain(cell,
               "is ambiguous: its day or its month may come first. Give --dates day-first or "
               "--dates month-first.");
    if (format.is_date)
      complain(cell,
               "is not a date like the others. Mend it, give --dates, or name the column in "
               "--categorical or --ignore.");
    if (number_in(cell, decimal_ == '.' ? ',' : '.'))
      complain(cell,
               fmt::format(
                   "is not a number with a decimal {}. Use one mark throughout, or give --decimal.",
                   decimal_ == '.' ? "point" : "comma"));
    complain(cell, "is not a number. Mend it, or name the column in --categorical or --ignore.");
  }

  std::uint64_t identity = 0;  // Stands for the value that was read last.

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  float empty(std::string_view cell) const {
    if (request_.on_empty != OnEmpty::kRefuse) return kEmpty;
    complain(cell, fmt::format("{}. --missing drop leaves such rows out of training, and --missing "
                               "fill puts in a feature's mean.{}",
                               cell.empty() ? "is empty" : "marks a missing value",
                               request_.is_text && !cell.empty()
                                   ? " If it is a class, name the column in --categorical."
                                   : ""));
  }

  float text(std::string_view cell) {
    if (const auto found = numbers_.find(cell); found != numbers_.end()) return found->second;
    if (cell.size() > kLongestText)
      complain(cell, "is longer than the limit of 1,000 bytes. Name the column in --ignore.");
    if (std::ssize(numbers_) == request_.most_texts) {
      complain(cell, fmt::format("makes more than the limit of {} different values. Name a column "
                                 "of names in --ignore; for a numeric target use --loss mse.",
                                 with_commas(request_.most_texts)));
    }
    const std::optional<double> number =
        request_.goes_by_value ? number_in(cell, decimal_) : std::nullopt;
    const std::string spelling = number && cell.find(decimal_) != std::string_view::npos
                                     ? fmt::format("{}", *number)
                                     : composed(cell);
    const auto [entry, is_new] = of_spelling_.emplace(spelling, static_cast<float>(texts_.size()));
    if (is_new) {
      texts_.push_back({spelling, records_.line()});
      hashes_.push_back(hash_of(spelling));
    }
    return numbers_[std::string(cell)] = entry->second;
  }

  [[noreturn]] void complain(std::string_view cell, const std::string& complaint) const {
    refuse(R"({} line {}, column "{}": {} {})", file_.name(), records_.line(),
           printable(file_.dialect().names[request_.index]),
           cell.empty() ? "the cell" : '"' + printable(cell) + '"', complaint);
  }

  const CsvFile& file_;
  const CsvRecords& records_;
  ColumnRequest request_;
  std::vector<Table::Text>& texts_;
  char decimal_;
  std::unordered_map<std::string, float, Hash, std::equal_to<>> numbers_;
  std::unordered_map<std::string, float> of_spelling_;
  std::vector<std::uint64_t> hashes_;  // Of each text.
};

}  // namespace

Table::Table(Index columns)
    : texts(columns), columns_(columns), page_rows_(ceil_div(kPageCells, columns)) {}

void Table::append(ConstFloats cells) {
  if (rows_++ % page_rows_ == 0) {
    if (rows_ > 1 && available_host_bytes() < 64 * kPageCells)
      refuse(
          "the table does not fit in memory beyond row {}. Save it as .npy or HDF5, which are not "
          "loaded.",
          with_commas(rows_));
    pages_.emplace_back().cells.reserve(page_rows_ * columns_);
  }
  pages_.back().cells.insert(pages_.back().cells.end(), cells.begin(), cells.end());
}

std::string Table::digest() const {
  Digest digest;
  for (const std::vector<Text>& column : texts) {
    for (const Text& text : column) digest.add(text.value).add("\t");
    digest.add("\n");
  }
  for (size_t i = 0; i < origins.size(); ++i) {
    if (origins[i] != 0) digest.add(fmt::format("{} {}\n", i, origins[i]));
  }
  for (const Page& page : pages_) digest.add(std::as_bytes(std::span(page.cells)));
  return digest.hex();
}

CsvFile::CsvFile(const Path& path, const CsvHints& hints) : CsvFile(Source(path), hints) {}

CsvFile::CsvFile(Source source, const CsvHints& hints)
    : reader_(std::move(source), hints.encoding, "a CSV or TSV file", std::string(kOnEncoding)) {
  constexpr size_t kLongestStart = 16 * kPiece;
  do {
    start_ += reader_.next();
  } while (start_.size() < kLongestStart && !reader_.has_ended() &&
           std::ranges::count_if(start_, [](char c) { return c == '\n' || c == '\r'; }) < 16);
  dialect_ = find_dialect(name(), start_, reader_.has_ended(), hints);
  for (Index index = 0; index < std::ssize(dialect_.names); ++index)
    indices_.emplace(folded(dialect_.names[index]), index);
  const std::string bare = folded(uncommented(dialect_.names.front()));
  if (!indices_.contains(bare)) indices_.emplace(bare, 0);
}

std::string CsvFile::describe() const {
  return fmt::format(
      "{}{}, decimal {}, {}{}", reader_.encoding().empty() ? "" : reader_.encoding() + ", ",
      dialect_.delimiter == ','   ? "commas"
      : dialect_.delimiter == ';' ? "semicolons"
      : dialect_.delimiter == ' ' ? "spaces"
      : dialect_.delimiter == '|' ? "bars"
                                  : "tabs",
      dialect_.decimal == '.' ? "point" : "comma", dialect_.has_header ? "a header" : "no header",
      dialect_.title_rows > 0 ? " below " + count_of(dialect_.title_rows, "title row") : "");
}

std::optional<Index> CsvFile::find(const std::string& column) const {
  std::string key = folded(trim(column));
  if (!indices_.contains(key)) key = folded(uncommented(trim(column)));
  const auto [first, last] = indices_.equal_range(key);
  const std::string exact = composed(trim(column));
  for (auto entry = first; entry != last; ++entry) {
    if (dialect_.names[entry->second] == exact) return entry->second;
  }
  if (first == last) return {};
  if (std::next(first) != last)
    refuse(R"({} is ambiguous: it has no column "{}", but both "{}" and "{}".)", name(),
           printable(column), printable(dialect_.names[first->second]),
           printable(dialect_.names[std::next(first)->second]));
  return first->second;
}

CsvRecords CsvFile::rows() {
  CsvRecords records(name(), dialect_.delimiter, [this] {
    return start_.empty() ? reader_.next() : std::exchange(start_, {});
  });
  Cells cells;
  for (Index skipped = dialect_.has_header ? -1 : 0; skipped < dialect_.title_rows; ++skipped)
    records.next(cells);
  return records;
}

std::vector<std::vector<std::string>> CsvFile::read_as_text(const std::vector<Index>& columns) {
  std::vector<std::vector<std::string>> texts(columns.size());
  CsvRecords records = rows();
  for (Cells cells; records.next(cells);) {
    for (size_t i = 0; i < columns.size(); ++i) texts[i].emplace_back(cells.at(columns[i]));
  }
  return texts;
}

Table CsvFile::read(const std::vector<ColumnRequest>& columns) {
  CsvRecords records = rows();
  Table table(std::ssize(columns));
  std::vector<ColumnReader> readers;
  readers.reserve(columns.size());
  for (size_t i = 0; i < columns.size(); ++i) {
    readers.emplace_back(*this, records, columns[i], table.texts[i]);
    table.origins.push_back(columns[i].format.origin);
  }
  Cells cells;
  std::vector<float> row(columns.size());
  std::vector<std::uint64_t> identities(columns.size());
  const Index features = std::ranges::count_if(columns, &ColumnRequest::is_feature);
  while (records.next(cells)) {
    if (cells.size() != dialect_.names.size())
      refuse("{} line {} has {}, and the table has {}.", name(), records.line(),
             count_of(std::ssize(cells), "cell"), count_of(std::ssize(dialect_.names), "column"));
    const auto drops = [&](const ColumnRequest& column) {
      return column.on_empty == OnEmpty::kDropRow && column.index >= 0 &&
             is_missing(column, cells[column.index]);
    };
    if (columns.front().on_empty == OnEmpty::kDropRow && std::ranges::any_of(columns, drops)) {
      table.dropped_rows.push_back(table.rows() + std::ssize(table.dropped_rows));
      continue;
    }
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = readers[i].read(cells);
      identities[i] = readers[i].identity;
      table.empty_cells += std::isnan(row[i]) && columns[i].index >= 0 ? 1 : 0;
    }
    table.fingerprints.push_back(hash_of(std::as_bytes(std::span(identities).first(features))));
    table.append(row);
  }
  if (table.rows() == 0)
    refuse("{} has no {}rows of samples.", name(), table.dropped_rows.empty() ? "" : "complete ");
  return table;
}

}  // namespace lockstep::io
