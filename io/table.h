#pragma once

#include <map>

#include "io/csv_dialect.h"
#include "io/csv_records.h"
#include "io/encoding.h"
#include "io/text_file.h"

namespace lockstep::io {

enum class OnEmpty { kRefuse, kKeep, kDropRow };

struct ColumnRequest {
  Index index = 0;  // If it is negative, the column counts as empty.
  bool is_text = false;
  OnEmpty on_empty = OnEmpty::kRefuse;
  Index most_texts = 0;  // How many different texts it may have.
  NumberFormat format;
  bool has_missing_marks = false;  // Among texts too, words such as NA stand for an empty cell.
  bool goes_by_value = false;      // Among texts, 1.0 is 1. Otherwise each spelling is its own.
  bool is_feature = false;         // These come first.
};

// Some columns of a file, at four bytes a cell. An empty cell is a NaN, and a text is its number.
class Table {
 public:
  struct Text {
    std::string value;
    Index first_line;
  };

  explicit Table(Index columns);

  Index rows() const { return rows_; }
  ConstFloats row(Index number) const {
    return pages_[number / page_rows_].span(number % page_rows_, columns_);
  }
  void append(ConstFloats cells);

  // The way that the file was saved makes no difference.
  std::string digest() const;

  std::vector<std::vector<Text>> texts;     // Of each column, as they first appear.
  std::vector<double> origins;              // Of each column.
  std::vector<std::uint64_t> fingerprints;  // Of each row's features, whatever the other rows are.
  std::vector<Index> dropped_rows;          // Their numbers among the file's samples, from 0.
  Index empty_cells = 0;

 private:
  struct Page {
    ConstFloats span(Index row, Index width) const {
      return ConstFloats(cells).subspan(row * width, width);
    }
    std::vector<float> cells;
  };

  Index columns_;
  Index page_rows_;
  Index rows_ = 0;
  std::vector<Page> pages_;  // One array would need twice its memory as it grew.
};

// A CSV or TSV file, gzipped or not. docs/data.md has the rules.
class CsvFile {
 public:
  CsvFile(const Path& path, const CsvHints& hints);
  CsvFile(Source source, const CsvHints& hints);

  const std::string& name() const { return reader_.name(); }
  const CsvDialect& dialect() const { return dialect_; }
  std::string describe() const;

  // By its exact name, or else by the only one that differs from it in case alone.
  std::optional<Index> find(const std::string& column) const;

  // Only one of these two may be called, once.
  Table read(const std::vector<ColumnRequest>& columns);
  std::vector<std::vector<std::string>> read_as_text(const std::vector<Index>& columns);

 private:
  CsvRecords rows();

  TextReader reader_;
  std::string start_;
  CsvDialect dialect_;
  std::multimap<std::string, Index> indices_;
};

}  // namespace lockstep::io
