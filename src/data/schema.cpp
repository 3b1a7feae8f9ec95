#include "src/data/schema.h"

#include <set>

#include "io/csv_records.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse_column(const io::CsvFile& file, const std::string& name,
                                std::string_view wanted_by) {
  const io::CsvDialect& dialect = file.dialect();
  if (!dialect.has_header) {
    refuse(R"({} has no header that names "{}", which {}. Its {} go by number from 1.)",
           file.name(), printable(name), wanted_by, count_of(std::ssize(dialect.names), "column"));
  }
  refuse(R"({} has no column "{}", which {}. Did you mean "{}"? It has {}.)", file.name(),
         printable(name), wanted_by, printable(nearest_name(name, dialect.names)),
         printable(join(dialect.names, ", ")));
}

// What pandas and readr call a column of row numbers, once it has been read and saved again.
bool is_made_up_name(std::string_view name) {
  const size_t digits = name.find_last_not_of("0123456789") + 1;
  return digits < name.size() &&
         (name.substr(0, digits) == "Unnamed: " || name.substr(0, digits) == "...");
}

// By its name, or by its number from 1.
std::optional<Index> index_of(const io::CsvFile& file, const std::string& name) {
  if (const std::optional<Index> index = file.find(name)) return index;
  const Index number = std::strtoll(name.c_str(), nullptr, 10);
  if (name != std::to_string(number) ||
      !Range{1, std::ssize(file.dialect().names) + 1}.contains(number))
    return {};
  return number - 1;
}

// A list of columns is cut at its commas, of which a name may have some.
std::vector<std::string> rejoined(const io::CsvFile& file, const std::vector<std::string>& pieces) {
  std::vector<std::string> names;
  for (const std::string& piece : pieces) {
    const bool is_open = !names.empty() && !index_of(file, names.back());
    const std::string spaced = is_open ? names.back() + ", " + piece : "";
    const std::string tight = is_open ? names.back() + "," + piece : "";
    if (is_open && (file.find(spaced) || file.find(tight))) {
      names.back() = file.find(spaced) ? spaced : tight;
    } else {
      names.push_back(piece);
    }
  }
  return names;
}

std::vector<bool> named_by(const io::CsvFile& file, const std::vector<std::string>& names,
                           std::string_view flag) {
  std::vector<bool> is_named(file.dialect().names.size());
  for (const Index index : indices_of(file, names, flag)) is_named[index] = true;
  return is_named;
}

}  // namespace

std::vector<Index> indices_of(const io::CsvFile& file, const std::vector<std::string>& names,
                              std::string_view flag) {
  std::vector<Index> indices;
  std::set<Index> seen;
  for (const std::string& name : rejoined(file, names)) {
    if (file.dialect().repeated_names.contains(io::composed(name)))
      refuse(
          R"({0} has several columns "{1}". Give --{2} the number of one, from 1, or for the second "{1}.1".)",
          file.name(), printable(name), flag);
    const std::optional<Index> index = index_of(file, name);
    if (!index) refuse_column(file, name, fmt::format("--{} names", flag));
    if (!seen.insert(*index).second) refuse(R"(--{} names "{}" twice.)", flag, printable(name));
    indices.push_back(*index);
  }
  return indices;
}

io::CsvFile open_table(const io::Path& path, const TableSettings& settings, const Schema* known) {
  io::CsvHints hints = settings.hints();
  if (known != nullptr) {
    for (const Column& column : known->features) hints.expected.push_back(column.name);
  }
  return {path, hints};
}

Schema choose_columns(const io::CsvFile& file, const TableSettings& settings, LossKind loss,
                      bool keeps_ids) {
  const io::CsvDialect& dialect = file.dialect();
  const std::vector<Index> targets = indices_of(file, settings.targets, "target");
  std::set<Index> unused(targets.begin(), targets.end());
  for (const Index index : indices_of(file, settings.ignored, "ignore")) {
    if (!unused.insert(index).second)
      refuse(R"(--target and --ignore both name "{}".)", printable(dialect.names[index]));
  }
  const std::vector<bool> is_categorical = named_by(file, settings.categorical, "categorical");
  const std::vector<bool> is_numeric = named_by(file, settings.numeric, "numeric");
  if (loss == LossKind::kSoftmax && targets.size() > 1)
    refuse(
        "--loss softmax takes one column of classes. For several targets use --loss mse, mae or "
        "logistic.");
  Schema schema;
  for (const Index index : targets) {
    const bool is_text =
        loss == LossKind::kSoftmax || (loss == LossKind::kLogistic && !dialect.is_numeric[index]);
    schema.targets.push_back({dialect.names[index], is_text});
    if (is_regression(loss)) schema.targets.back().format = dialect.formats[index];
    schema.targets.back().takes_any_text = is_categorical[index];
    // pandas writes the classes 0 and 1 as 0.0 and 1.0 once a cell is missing.
    schema.targets.back().goes_by_value =
        is_text && dialect.is_numeric[index] && !is_categorical[index];
  }
  for (Index index = 0; index < std::ssize(dialect.names); ++index) {
    // pandas and R write their row numbers under an empty name.
    const std::string& name = dialect.names[index];
    if (unused.contains(index) || name.empty() || is_made_up_name(name)) continue;
    if (is_categorical[index] && is_numeric[index])
      refuse(R"(--categorical and --numeric both name "{}".)", printable(name));
    if (dialect.is_id[index] && !keeps_ids && !is_categorical[index] && !is_numeric[index])
      continue;
    schema.features.push_back(
        {name, (!dialect.is_numeric[index] && !is_numeric[index]) || is_categorical[index]});
    if (!schema.features.back().is_text) schema.features.back().format = dialect.formats[index];
  }
  // The only feature that a user gives is meant, as the x of a curve is.
  if (schema.features.empty() && !keeps_ids) return choose_columns(file, settings, loss, true);
  if (schema.features.empty())
    refuse("{} has no columns left to predict from: it was read with {}.", file.name(),
           file.describe());
  return schema;
}

Schema plain_columns(const io::CsvFile& file, const TableSettings& settings, const Task& task) {
  Schema schema = choose_columns(file, settings, task.loss, true);
  if (task.input != Shape{std::ssize(schema.features)})
    schema = choose_columns(file, settings, task.loss);
  if (task.ids > 0 || !task.normalization.mean.empty() ||
      task.input != Shape{std::ssize(schema.features)}) {
    refuse(
        "{} has {}, and the model takes arrays of shape {}. Leave columns out with --ignore, or "
        "give a .npy file.",
        file.name(), count_of(std::ssize(schema.features), "feature"), format_shape(task.input));
  }
  for (Column& column : schema.features) column.is_text = false;
  for (Column& column : schema.targets) {
    column.goes_by_value = column.is_text = task.loss == LossKind::kSoftmax;
    for (Index i = 0; column.is_text && i < task.outputs; ++i)
      column.categories.push_back(std::to_string(i));
  }
  return schema;
}

std::vector<Index> find_columns(const io::CsvFile& file, const Schema& schema,
                                const TableSettings& settings) {
  const io::CsvDialect& dialect = file.dialect();
  const bool has_names = std::ranges::any_of(
      schema.features, [](const Column& column) { return !io::number_in(column.name, '.'); });
  std::vector<Index> indices;
  if (!dialect.has_header && schema.targets.empty() &&
      dialect.names.size() == schema.features.size() && (!has_names || settings.header)) {
    indices.resize(schema.features.size());
    std::iota(indices.begin(), indices.end(), 0);
    return indices;
  }
  std::set<std::string> ignored;
  for (const std::string& name : rejoined(file, settings.ignored)) {
    const std::optional<Index> index = index_of(file, name);
    ignored.insert(index ? dialect.names[*index] : name);
  }
  std::map<Index, std::string> taken;
  for (const std::vector<Column>* columns : {&schema.features, &schema.targets}) {
    for (const Column& column : *columns) {
      const std::optional<Index> index = file.find(column.name);
      if (columns == &schema.features &&
          ignored.contains(index ? dialect.names[*index] : column.name)) {
        indices.push_back(-1);
        continue;
      }
      if (!index) refuse_column(file, column.name, "the model needs");
      if (const auto [other, is_new] = taken.emplace(*index, column.name); !is_new)
        refuse(R"({} has only "{}" for both "{}" and "{}", which the model needs.)", file.name(),
               printable(dialect.names[*index]), printable(other->second), printable(column.name));
      indices.push_back(*index);
    }
  }
  return indices;
}

}  // namespace lockstep
