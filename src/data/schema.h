#pragma once

#include "io/table.h"
#include "src/data/table_settings.h"
#include "src/data/task.h"

// Decides which of a file's columns are what.
namespace lockstep {

// With no categories or scaling yet.
Schema choose_columns(const io::CsvFile& file, const TableSettings& settings, LossKind loss);

// For a model that was not trained on a table: features as they are, and classes by number.
Schema plain_columns(const io::CsvFile& file, const TableSettings& settings, const Task& task);

io::CsvFile open_table(const io::Path& path, const TableSettings& settings, const Schema* known);

// Where the file has the features, and then the targets. It may have other columns too.
std::vector<Index> find_columns(const io::CsvFile& file, const Schema& schema,
                                const TableSettings& settings);

}  // namespace lockstep
