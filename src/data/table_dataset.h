#pragma once

#include "src/data/dataset.h"
#include "src/data/schema.h"
#include "src/data/subset.h"

namespace lockstep {

// The rows of a table, with text one-hot encoded and numbers standardised. Copies share the rows.
class TableDataset : public SampleFile {
 public:
  // Reads the schema's columns. Call `bind` before any sample is read.
  TableDataset(io::CsvFile& file, Schema schema, const TableSettings& settings, LossKind loss);

  void read(Index sample, const SampleBuffers& buffers, Index row) const override;
  Index label_of(Index sample) const override;
  std::uint64_t fingerprint(Index in_file) const override { return table_->fingerprints[in_file]; }
  std::optional<std::uint64_t> group_of(Index in_file) const override;
  std::string name_of(Index in_file) const override;
  std::string_view kind_of_names() const override {
    return "rows, counting from 1 below the header";
  }

  void group_by(const std::string& column, const std::vector<std::string>& cells);

  // Categories come from the whole file, and the scaling from the subset.
  void learn_features();
  void learn_targets();

  // Matches the file's texts to the categories. Refuses a class that is not among them, and
  // a feature that is empty or mostly unknown.
  void bind();

  bool lacks_features() const { return std::ranges::count(in_file_, -1) > 0; }  // By --ignore.
  Task task() const;
  std::string digest() const;
  std::string describe_columns() const;

 private:
  Index row_in_file(Index in_file) const;  // It counts the rows that were dropped too.
  void learn(std::vector<Column>& columns, Index first, bool scales);
  void check_features() const;
  void check_targets() const;

  std::string name_;
  Schema schema_;
  LossKind loss_;
  std::shared_ptr<const io::Table> table_;
  std::vector<std::vector<Index>> category_of_;  // Indexed by column, then text. -1: unknown.
  std::vector<Index> in_file_;  // The number of each column there, as find_columns gives it.
  std::shared_ptr<const std::vector<std::uint64_t>> groups_;  // For each of those rows.
  Index width_ = 0;
};

}  // namespace lockstep
