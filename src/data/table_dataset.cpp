#include "src/data/table_dataset.h"

#include <cmath>
#include <set>

#include "io/csv_records.h"
#include "io/encoding.h"
#include "ops/base/digest.h"

namespace lockstep {
namespace {

constexpr Index kMostCategories = 4096;
constexpr Index kMostTableClasses = Index{1} << 17;
// In a table this short, a column whose values all differ may still be categorical.
constexpr Index kFewRows = 30;

io::Table read_columns(io::CsvFile& file, const std::vector<Index>& indices, const Schema& schema,
                       const TableSettings& settings) {
  std::vector<io::ColumnRequest> requests;
  for (const Index index : indices) {
    const bool is_target = requests.size() >= schema.features.size();
    const Column& column = is_target ? schema.targets[requests.size() - schema.features.size()]
                                     : schema.features[requests.size()];
    const io::OnEmpty on_empty = settings.missing == Missing::kDrop ? io::OnEmpty::kDropRow
                                 : settings.missing == Missing::kFill && !is_target
                                     ? io::OnEmpty::kKeep
                                     : io::OnEmpty::kRefuse;
    // A later file may write its dates in another order, and then shows it or has --dates.
    io::NumberFormat format = column.format;
    if (index >= 0 && file.dialect().formats[index].order != io::DateOrder::kUnknown)
      format.order = file.dialect().formats[index].order;
    const bool has_marks = is_target && !column.takes_any_text &&
                           std::ranges::none_of(column.categories, io::is_missing_class);
    requests.push_back(
        {index, column.is_text, on_empty,
         is_target || !column.categories.empty() ? kMostTableClasses : kMostCategories, format,
         has_marks, column.goes_by_value, !is_target});
  }
  return file.read(requests);
}

// Sorts numbers by value, followed by words in byte order.
std::vector<std::string> sorted_texts(const std::vector<io::Table::Text>& texts) {
  std::vector<std::string> all;
  all.reserve(texts.size());
  for (const io::Table::Text& text : texts) all.push_back(text.value);
  std::ranges::sort(all, {}, [](const std::string& text) {
    return std::pair(io::number_in(text, '.').value_or(INFINITY), std::string_view(text));
  });
  return all;
}

std::string list_of(const std::vector<std::string>& names) { return printable(join(names, ", ")); }

// What stays of a category when a spreadsheet makes TRUE of True, or pandas 2.0 of 2.
std::string looks_of(const std::string& category) {
  return io::folded(category.substr(0, category.size() - (category.ends_with(".0") ? 2 : 0)));
}

// Names two categories that look like one value typed in two ways, or returns "".
std::string lookalikes(const Column& column) {
  std::map<std::string, std::string_view> seen;
  for (const std::string& category : column.categories) {
    const auto [first, is_new] =
        seen.emplace(io::folded(category.substr(0, category.find_last_not_of('.') + 1)), category);
    if (!is_new)
      return fmt::format(R"("{}" and "{}")", printable(first->second), printable(category));
  }
  return "";
}

}  // namespace

TableDataset::TableDataset(io::CsvFile& file, Schema schema, const TableSettings& settings,
                           LossKind loss)
    : name_(file.name()),
      schema_(std::move(schema)),
      loss_(loss),
      in_file_(find_columns(file, schema_, settings)) {
  table_ = std::make_shared<io::Table>(read_columns(file, in_file_, schema_, settings));
  subset = Subset(table_->rows());
  std::string found = fmt::format("{}: {}; {}", name_, count_of(size(), "row"), file.describe());
  if (!table_->dropped_rows.empty())
    found += fmt::format("; {} with empty cells dropped",
                         count_of(std::ssize(table_->dropped_rows), "row"));
  if (table_->empty_cells > 0)
    found += fmt::format("; {} filled", count_of(table_->empty_cells, "empty cell"));
  const std::set<Index> used(in_file_.begin(), in_file_.end());
  std::vector<std::string> unused;
  for (Index index = 0; const std::string& name : file.dialect().names) {
    if (!used.contains(index))
      unused.push_back(name.empty()                  ? "one with no name"
                       : file.dialect().is_id[index] ? name + " (an id)"
                                                     : name);
    ++index;
  }
  findings.push_back(
      unused.empty() ? found : fmt::format("{}; columns left out: {}", found, list_of(unused)));
}

Index TableDataset::row_in_file(Index in_file) const {
  const std::vector<Index>& dropped = table_->dropped_rows;
  const auto end = std::ranges::partition_point(
      dropped, [&](const Index& row) { return row - (&row - dropped.data()) <= in_file; });
  return in_file + (end - dropped.begin());
}

std::string TableDataset::name_of(Index in_file) const {
  return std::to_string(row_in_file(in_file) + 1);
}

void TableDataset::group_by(const std::string& column, const std::vector<std::string>& cells) {
  if (std::ssize(cells) != table_->rows() + std::ssize(table_->dropped_rows))
    fail("{} changed while it was read.", name_);
  std::vector<std::uint64_t> groups(table_->rows());
  for (Index row = 0; row < table_->rows(); ++row) {
    const std::string name(trim(cells[row_in_file(row)]));
    if (name.empty() || io::is_missing_class(name))
      refuse(R"({}: row {} has no "{}", so --valid-by cannot place it.)", name_, name_of(row),
             printable(column));
    // Joining two groups by mistake leaks nothing, and parting one would.
    groups[row] = hash_of(looks_of(name));
  }
  groups_ = std::make_shared<std::vector<std::uint64_t>>(std::move(groups));
}

std::optional<std::uint64_t> TableDataset::group_of(Index in_file) const {
  return groups_ ? std::optional((*groups_)[in_file]) : std::nullopt;
}

std::string TableDataset::digest() const {
  return groups_ ? Digest().add(table_->digest()).add(std::as_bytes(std::span(*groups_))).hex()
                 : table_->digest();
}

void TableDataset::learn(std::vector<Column>& columns, Index first, bool scales) {
  struct Sums {
    double origin = NAN;  // Subtracting a value of the data avoids cancellation.
    double count = 0;
    double values = 0;
    double squares = 0;
  };
  std::vector<Sums> all(scales ? columns.size() : 0);
  for (Index sample = 0; scales && sample < size(); ++sample) {
    const float* cell = &table_->row(subset.in_file(sample))[first];
    for (Sums& sums : all) {
      const double value = *cell++;
      if (std::isnan(value)) continue;
      if (sums.count++ == 0) sums.origin = value;
      sums.values += value - sums.origin;
      sums.squares += (value - sums.origin) * (value - sums.origin);
    }
  }
  for (size_t i = 0; i < columns.size(); ++i) {
    Column& column = columns[i];
    if (scales && all[i].count == 0)
      refuse(R"({}: the column "{}" is empty. Leave it out with --ignore.)", name_,
             printable(column.name));
    column.categories = sorted_texts(table_->texts[first + i]);
    if (const std::string pair = lookalikes(column); !pair.empty())
      findings.push_back(fmt::format(R"(  "{}" has both {}, which count as different)",
                                     printable(column.name), pair));
    if (column.is_text || !scales) continue;
    const double shift = all[i].values / all[i].count;
    const double variance = all[i].squares / all[i].count - shift * shift;
    column.mean = column.format.origin + (all[i].origin + shift);
    column.deviation = variance > 0 ? std::sqrt(variance) : 1;
  }
}

void TableDataset::learn_features() {
  learn(schema_.features, 0, true);
  for (const Column& column : schema_.features) {
    if (table_->rows() > kFewRows && column.width() == table_->rows())
      refuse(
          R"({}: every row has its own text in the column "{}", so nothing can be learnt from it. Leave it out with --ignore.)",
          name_, printable(column.name));
  }
}

void TableDataset::learn_targets() {
  learn(schema_.targets, std::ssize(schema_.features), is_regression(loss_));
  for (const Column& column : schema_.targets) {
    if (!column.is_text) continue;
    const std::string start =
        fmt::format(R"({}: the column "{}" has)", name_, printable(column.name));
    if (column.width() < 2) refuse("{} only one class: there is nothing to learn.", start);
    if (loss_ == LossKind::kLogistic && column.width() > 2)
      refuse("{} {} classes, and --loss logistic takes two. Use --loss softmax.", start,
             column.width());
    const auto is_fraction = [](const std::string& text) {
      const double value = io::number_in(text, '.').value_or(0);
      return value != std::floor(value);
    };
    if (std::ranges::any_of(column.categories, is_fraction) ||
        (table_->rows() > kFewRows && 2 * column.width() > table_->rows()))
      refuse(
          "{} {} different values, which do not look like classes. For regression use --loss mse.",
          start, with_commas(column.width()));
    const auto is_number = [](const std::string& text) {
      return io::number_in(text, '.').has_value();
    };
    if (column.width() > kFewClasses && !column.takes_any_text &&
        std::ranges::all_of(column.categories, is_number))
      findings.push_back(fmt::format(
          R"(  "{}" has {} different whole numbers, each of which counts as a class. If they are amounts, use --loss mse)",
          printable(column.name), with_commas(column.width())));
  }
}

void TableDataset::bind() {
  width_ = schema_.inputs();
  category_of_.clear();
  for (const std::vector<Column>* columns : {&schema_.features, &schema_.targets}) {
    for (const Column& column : *columns) {
      std::map<std::string, Index> known;
      for (Index number = 0; const std::string& category : column.categories)
        known.emplace(io::composed(category), number++);
      std::map<std::string, std::string_view> by_looks;
      for (const std::string& category : column.categories)
        by_looks.emplace(looks_of(category), category);
      std::vector<Index> numbers;
      std::vector<std::string> unknown;
      for (const io::Table::Text& text : table_->texts[category_of_.size()]) {
        const auto found = known.find(text.value);
        numbers.push_back(found == known.end() ? -1 : found->second);
        if (found != known.end()) continue;
        if (columns == &schema_.targets) {
          refuse(R"({} line {}, column "{}": the model has no class "{}". It has {}.)", name_,
                 text.first_line, printable(column.name), printable(text.value),
                 list_of(column.categories));
        }
        if (const auto alike = by_looks.find(looks_of(text.value)); alike != by_looks.end())
          refuse(
              R"({} line {}, column "{}": the model knows "{}", but not "{}". Spell them alike, or name the column in --ignore.)",
              name_, text.first_line, printable(column.name), printable(alike->second),
              printable(text.value));
        unknown.push_back(text.value);
      }
      if (!unknown.empty())
        findings.push_back(fmt::format(
            R"(  "{}" has values that training never saw, which count as no category: {})",
            printable(column.name), list_of(unknown)));
      category_of_.push_back(std::move(numbers));
    }
  }
  check_features();
  if (loss_ == LossKind::kLogistic) check_targets();
}

void TableDataset::check_features() const {
  constexpr Index kLeastEvidence = 10;  // In fewer rows, either may be chance.
  std::vector<Index> filled(schema_.features.size());
  std::vector<Index> unknown(filled.size());
  for (Index row = 0; row < table_->rows(); ++row) {
    const ConstFloats cells = table_->row(row);
    for (size_t i = 0; i < filled.size(); ++i) {
      if (std::isnan(cells[i])) continue;
      ++filled[i];
      if (schema_.features[i].is_text && category_of_[i][static_cast<size_t>(cells[i])] < 0)
        ++unknown[i];
    }
  }
  for (size_t i = 0; i < filled.size(); ++i) {
    const Column& column = schema_.features[i];
    const bool is_empty = filled[i] == 0 && table_->rows() >= kLeastEvidence;
    if (in_file_[i] < 0 ||
        !(is_empty || (filled[i] >= kLeastEvidence && 2 * unknown[i] > filled[i])))
      continue;
    refuse(R"({}: the column "{}" {}. Mend it, or name it in --ignore to do without it.)", name_,
           printable(column.name),
           is_empty
               ? "is empty"
               : fmt::format("has values that training never saw in {} of {}. It has {}, and the "
                             "model knows {}",
                             with_commas(unknown[i]), count_of(filled[i], "row"),
                             list_of(sorted_texts(table_->texts[i])), list_of(column.categories)));
  }
}

void TableDataset::check_targets() const {
  for (Index row = 0; row < table_->rows(); ++row) {
    for (size_t i = 0; i < schema_.targets.size(); ++i) {
      const float value = table_->row(row)[schema_.features.size() + i];
      if (value >= 0 && value <= 1) continue;
      refuse(
          R"({}: sample {} has {} in the column "{}", and --loss logistic needs targets from 0 to 1.)",
          name_, row + 1, value, printable(schema_.targets[i].name));
    }
  }
}

Task TableDataset::task() const {
  return {loss_,
          {schema_.inputs()},
          schema_.outputs(loss_),
          nullptr,
          std::make_shared<Schema>(schema_)};
}

std::string TableDataset::describe_columns() const {
  std::vector<std::string> numbers;
  std::vector<std::string> texts;
  std::vector<std::string> targets;
  std::vector<std::string> dates;
  for (const Column& column : schema_.features)
    (column.is_text          ? texts
     : column.format.is_date ? dates
                             : numbers)
        .push_back(column.is_text ? fmt::format("{} ({})", column.name, column.width())
                                  : column.name);
  for (const Column& column : schema_.targets)
    targets.push_back(column.is_text
                          ? fmt::format("{} ({})", column.name, join(column.categories, ", "))
                          : column.name);
  std::string text;
  if (!numbers.empty()) text += fmt::format("  numbers: {}\n", list_of(numbers));
  if (!dates.empty()) text += fmt::format("  dates, as points in time: {}\n", list_of(dates));
  if (!texts.empty()) text += fmt::format("  one-hot: {}\n", list_of(texts));
  return text + "  to predict: " + list_of(targets);
}

Index TableDataset::label_of(Index sample) const {
  return category_of_.back()[static_cast<size_t>(table_->row(subset.in_file(sample)).back())];
}

void TableDataset::read(Index sample, const SampleBuffers& buffers, Index row) const {
  const ConstFloats cells = table_->row(subset.in_file(sample));
  size_t at = 0;
  const auto category = [&] {
    return std::isnan(cells[at]) ? -1 : category_of_[at][static_cast<size_t>(cells[at])];
  };
  const auto scaled = [&](const Column& column) {
    return std::isnan(cells[at])
               ? 0
               : static_cast<float>((cells[at] - (column.mean - column.format.origin)) /
                                    column.deviation);
  };
  float* out = &buffers.inputs[row * width_];
  for (const Column& column : schema_.features) {
    if (column.is_text) {
      std::fill_n(out, column.width(), 0.0F);
      if (category() >= 0) out[category()] = 1;
    } else {
      *out = scaled(column);
    }
    out += column.width();
    ++at;
  }
  if (!buffers.labels.empty())
    return void(buffers.labels[row] = schema_.targets.empty() ? ops::kNoLabel : category());
  Index target = row * std::ssize(schema_.targets);
  for (const Column& column : schema_.targets) {
    buffers.targets[target++] = column.is_text ? static_cast<float>(category()) : scaled(column);
    ++at;
  }
}

}  // namespace lockstep
