#pragma once

#include "io/table.h"
#include "src/data/table_settings.h"
#include "src/data/task.h"

namespace lockstep {

// Finds the columns that a flag gives by name or by number.
std::vector<Index> indices_of(const io::CsvFile& file, const std::vector<std::string>& names,
                              std::string_view flag);

// Picks the feature and target columns. Their categories and scaling are learnt later.
Schema choose_columns(const io::CsvFile& file, const TableSettings& settings, LossKind loss,
                      bool keeps_ids = false);

// For a model that was not trained on a table: features stay unscaled, and classes are numbers.
Schema plain_columns(const io::CsvFile& file, const TableSettings& settings, const Task& task);

io::CsvFile open_table(const io::Path& path, const TableSettings& settings, const Schema* known);

// Returns the file's column indices of the features, then of the targets. It may have others too.
// A feature that --ignore names gets -1.
std::vector<Index> find_columns(const io::CsvFile& file, const Schema& schema,
                                const TableSettings& settings);

}  // namespace lockstep
