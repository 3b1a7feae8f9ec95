#pragma once

#include "io/csv_dialect.h"
#include "src/job/flags.h"

namespace lockstep {

enum class Missing { kError, kFill, kDrop };

inline constexpr std::array<Named<io::DateOrder>, 3> kDateOrders{
    {{"auto", io::DateOrder::kUnknown},
     {"day-first", io::DateOrder::kDayFirst},
     {"month-first", io::DateOrder::kMonthFirst}}};

struct TableSettings {
  std::vector<std::string> targets;
  std::vector<std::string> ignored;
  std::vector<std::string> categorical;
  std::vector<std::string> numeric;
  Missing missing = Missing::kError;
  char delimiter = 0;
  char decimal = 0;
  std::optional<bool> header;
  io::DateOrder dates = io::DateOrder::kUnknown;
  std::string encoding;

  io::CsvHints hints() const { return {delimiter, decimal, header, targets, dates, encoding}; }
};

// Only training chooses how columns are encoded.
void add_table_flags(cli::Flags& flags, TableSettings& settings, bool trains);

}  // namespace lockstep
