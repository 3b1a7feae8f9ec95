#include "src/data/table_settings.h"

#include "ops/base/error.h"

#include <array>

namespace lockstep {
namespace {

constexpr std::array<Named<Missing>, 3> kMissing{
    {{"error", Missing::kError}, {"fill", Missing::kFill}, {"drop", Missing::kDrop}}};
constexpr std::array<Named<char>, 6> kDelimiters{
    {{"auto", 0}, {"comma", ','}, {"semicolon", ';'}, {"tab", '\t'}, {"bar", '|'}, {"space", ' '}}};
constexpr std::array<Named<char>, 3> kDecimals{{{"auto", 0}, {"point", '.'}, {"comma", ','}}};
constexpr std::array<Named<std::optional<bool>>, 3> kHeaders{
    {{"auto", std::nullopt}, {"yes", true}, {"no", false}}};

}  // namespace

void add_table_flags(cli::Flags& flags, TableSettings& settings, bool trains) {
  flags.topic("Tables", trains ? cli::Role::kDefines : cli::Role::kLocal);
  flags.add("target", cli::list(settings.targets, "COLUMNS"), "",
            trains ? "The columns of a CSV or TSV file to predict, by name or by number from 1."
                   : "For a model that was not trained on a table: the columns that it predicts.");
  flags.add("ignore", cli::list(settings.ignored, "COLUMNS"), "",
            "Columns to leave out. If the model was trained on one, it counts as empty.");
  if (trains) {
    flags.add("categorical", cli::list(settings.categorical, "COLUMNS"), "",
              "Columns whose numbers or dates are names of categories, or a target in which NA is "
              "a class.");
    flags.add("numeric", cli::list(settings.numeric, "COLUMNS"), "",
              "Columns of numbers to keep, although they look like ids.");
  }
  flags.add("missing", cli::choice(settings.missing, kMissing), "error",
            "For an empty cell: refuse the file, take the feature's mean, or leave the row out.");
  flags.add("encoding", cli::text(settings.encoding, "NAME"), "",
            fmt::format("The encoding of a table or a text with no byte-order mark, such as "
                        "windows-1252 or shift_jis. Default: {}.",
                        trains ? "UTF-8" : "that of training"));
  flags.topic("Tables");
  flags.add("delimiter", cli::choice(settings.delimiter, kDelimiters), "auto",
            "The column separator.");
  flags.add("decimal", cli::choice(settings.decimal, kDecimals), "auto", "The decimal mark.");
  flags.add("header", cli::choice(settings.header, kHeaders), "auto",
            "Whether the first row names the columns.");
  flags.add("dates", cli::choice(settings.dates, kDateOrders), "auto",
            "How to read a date such as 01/02/2024.");
}

}  // namespace lockstep
