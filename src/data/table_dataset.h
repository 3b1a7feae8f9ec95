#pragma once

#include "src/data/dataset.h"
#include "src/data/schema.h"
#include "src/data/subset.h"

namespace lockstep {

// The rows of a table, with text one-hot encoded and numbers standardised. Copies share the rows.
class TableDataset : public Dataset {
 public:
  // Reads the schema's columns. Call `bind` before any sample is read.
  TableDataset(io::CsvFile& file, Schema schema, const TableSettings& settings, LossKind loss);

  Index size() const override { return subset.size(); }
  void read(Index sample, const SampleBuffers& buffers, Index row) const override;
  Index label_of(Index sample) const override;

  // Categories come from the whole file, and the scaling from the subset.
  void learn_features();
  void learn_targets();

  // Matches the file's texts to the categories. Refuses a class that is not among them.
  void bind();

  Task task() const;
  std::string digest() const { return table_->digest(); }
  std::string describe_columns() const;

 private:
  void learn(std::vector<Column>& columns, Index first, bool scales);
  void check_targets() const;

  std::string name_;
  Schema schema_;
  LossKind loss_;
  std::shared_ptr<const io::Table> table_;
  std::vector<std::vector<Index>> category_of_;  // Indexed by column, then text. -1: unknown.
  Index width_ = 0;

 public:
  Subset subset;
};

}  // namespace lockstep
