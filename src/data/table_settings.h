#pragma once

#include "io/csv_dialect.h"
#include "src/job/flags.h"

namespace lockstep {

enum class Missing { kError, kFill, kDrop };

struct TableSettings {
  std::vector<std::string> targets;
  std::vector<std::string> ignored;
  std::vector<std::string> categorical;
  Missing missing = Missing::kError;
  char delimiter = 0;
  char decimal = 0;
  std::optional<bool> header;

  io::CsvHints hints() const { return {delimiter, decimal, header, targets}; }
};

// Only training chooses how columns are encoded.
void add_table_flags(cli::Flags& flags, TableSettings& settings, bool trains);

}  // namespace lockstep
