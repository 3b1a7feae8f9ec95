#include "io/predictions.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "io/array.h"
#include "io/csv_records.h"
#include "io/encoding.h"
#include "io/hdf5.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

using Doubles = std::span<const double>;

constexpr std::string_view kPredictionsMark = "Lockstep predictions";
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

Index likeliest(Doubles row) { return std::ranges::max_element(row) - row.begin(); }

bool is_plain_ascii(const std::string& text) {
  return std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; });
}

Path receipt_of(const Path& path) {
  return path.parent_path() / fmt::format(".{}.lockstep", path.filename().string());
}

std::string digest_of_file(const Path& path) {
  std::error_code ignored;
  return file_size(path, ignored) > 0 && !ignored
             ? Digest().add(Mapping::of_file(path).bytes()).hex()
             : "none";
}

class StreamWriter : public PredictionWriter {
 public:
  explicit StreamWriter(const Path& path) : name_(path.empty() ? "standard output" : path) {
    if (!path.empty()) pending_.emplace(path);
    file_.emplace(pending_ ? open(pending_->temporary().c_str(),
                                  O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)
                           : dup(STDOUT_FILENO));
    if (file_->get() < 0) fail("cannot write {}: {}.", name_.string(), last_system_error());
  }

  void finish() override {
    if (pending_) pending_->commit();
  }

 protected:
  void write(std::string_view text) const { write_all(*file_, text, name_); }

  Path name_;
  std::optional<PendingFile> pending_;

 private:
  std::optional<Descriptor> file_;
};

class CsvWriter : public StreamWriter {
 public:
  CsvWriter(const Path& path, const PredictionLayout& layout, char delimiter)
      : StreamWriter(path),
        delimiter_(delimiter),
        has_classes_(!layout.class_column.empty()),
        needs_double_(layout.needs_double),
        kept_(layout.kept) {
    needs_double_.resize(layout.columns.size());
    std::vector<std::string> header;
    bool is_ascii = true;
    for (const auto& [name, cells] : kept_) {
      header.push_back(cell(name));
      is_ascii = is_ascii && std::ranges::all_of(cells, is_plain_ascii);
    }
    if (has_classes_) header.push_back(cell(layout.class_column));
    for (const std::string& name : layout.columns) {
      names_.push_back(cell(name));
      header.push_back(cell(has_classes_ ? "p_" + name : name));
    }
    const std::string line = join(header, {&delimiter_, 1}) + "\n";
    // Without a byte order mark, Excel reads UTF-8 in the local code page.
    if (!path.empty() && !(is_ascii && is_plain_ascii(line))) write(kByteOrderMark);
    write(line);
  }

  void add(Doubles rows) override {
    std::string text;
    for (size_t start = 0; start < rows.size(); start += names_.size()) {
      const Doubles row = rows.subspan(start, names_.size());
      for (const PredictionLayout::Kept& kept : kept_)
        text.append(cell(kept.cells.at(written_))) += delimiter_;
      ++written_;
      if (has_classes_) text.append(names_[likeliest(row)]) += delimiter_;
      for (size_t i = 0; i < row.size(); ++i) {
        text += needs_double_[i] ? fmt::format("{:.15g}", row[i])
                                 : fmt::to_string(static_cast<float>(row[i]));
        text += delimiter_;
      }
      text.back() = '\n';
    }
    write(text);
  }

  // The receipt also covers the file that is replaced, in case this is killed in between.
  void finish() override {
    if (!pending_) return;
    const std::string earlier = digest_of_file(name_);
    if (earlier != "none") check_replaceable("--out", name_, predictions_kind());
    replace_file(receipt_of(name_),
                 fmt::format("{}\n{}\n", digest_of_file(pending_->temporary()), earlier));
    pending_->commit();
  }

 private:
  // A spreadsheet would evaluate text that starts like a formula, even in quotes. Signs alone, as
  // in the classes + and -, are none.
  std::string cell(const std::string& given) const {
    std::string text = pending_ ? given : without_controls(given);
    const bool is_formula = text.find_first_of("=+-@\t\r") == 0 && !number_in(text, '.') &&
                            text.find_first_not_of("=+-@/ ") != std::string::npos;
    if (!is_formula && text.find_first_of(",;\t\"\r\n") == std::string::npos) return text;
    std::string quoted = is_formula ? "\"'" : "\"";
    for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
    return quoted + '"';
  }

  char delimiter_;
  bool has_classes_;
  std::vector<bool> needs_double_;
  std::vector<PredictionLayout::Kept> kept_;
  std::vector<std::string> names_;
  size_t written_ = 0;
};

class NpyWriter : public StreamWriter {
 public:
  NpyWriter(const Path& path, const PredictionLayout& layout) : StreamWriter(path) {
    write(npy_header("f4", {layout.rows, std::ssize(layout.columns)}, kPredictionsMark));
  }

  void add(Doubles rows) override {
    const std::vector<float> values(rows.begin(), rows.end());
    write({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
  }
};

class Hdf5Writer : public PredictionWriter {
 public:
  Hdf5Writer(const Path& path, PredictionLayout layout) : path_(path), layout_(std::move(layout)) {}

  void add(Doubles rows) override {
    values_.insert(values_.end(), rows.begin(), rows.end());
    const size_t width = layout_.columns.size();
    for (size_t start = 0; start < rows.size(); start += width)
      classes_.push_back(static_cast<float>(likeliest(rows.subspan(start, width))));
  }

  void finish() override {
    PendingFile pending(path_);
    try {
      const hdf5::Lock lock;
      hdf5::Handle file = hdf5::create_file(pending.temporary());
      hdf5::write_attribute(file, "contents", std::string(kPredictionsMark));
      const bool has_classes = !layout_.class_column.empty();
      const Index width = std::ssize(layout_.columns);
      hdf5::write_numbers(file, has_classes ? "probabilities" : "values",
                          std::array{layout_.rows, width}, values_)
          .close();
      hdf5::write_texts(file, "names", layout_.columns).close();
      std::vector<std::string> kept_names;
      for (const auto& [name, cells] : layout_.kept) {
        hdf5::write_texts(file, fmt::format("kept_{}", kept_names.size()), cells).close();
        kept_names.push_back(name);
      }
      if (!kept_names.empty()) hdf5::write_texts(file, "kept_names", kept_names).close();
      if (has_classes) {
        hdf5::write_numbers(file, "class", std::array{layout_.rows}, classes_, hdf5::Stored::kInt32)
            .close();
      }
      file.close();
    } catch (const hdf5::Failure& failure) {
      fail("cannot write {}: {}.", path_.string(), failure.what());
    }
    pending.commit();
  }

 private:
  Path path_;
  PredictionLayout layout_;
  std::vector<float> values_;
  std::vector<float> classes_;
};

bool holds_only_predictions(const Path& path) {
  const hdf5::Lock lock;
  try {
    const hdf5::Handle file = hdf5::open_file(path);
    if (!hdf5::has_attribute(file, "contents") ||
        hdf5::text_attribute(file, "contents") != kPredictionsMark)
      return false;
    std::vector<std::string> all = hdf5::datasets_in(file);
    std::erase_if(all, [](const std::string& name) { return name.starts_with("kept_"); });
    const std::string names = join(all, " ");
    return names == "names values" || names == "class names probabilities";
  } catch (const hdf5::Failure&) {
    return false;
  }
}

}  // namespace

OutputKind predictions_kind() {
  return {"an unchanged file of predictions", [](const Path& path) {
            if (hdf5::is_hdf5(start_of(path, 4096))) return holds_only_predictions(path);
            const std::string receipt = start_of(receipt_of(path), 256);
            return has_npy_mark(path, kPredictionsMark) ||
                   (!receipt.empty() && receipt.find(digest_of_file(path)) != std::string::npos);
          }};
}

bool has_room_for_text(const Path& path) { return folded(path.extension().string()) != ".npy"; }

std::unique_ptr<PredictionWriter> write_predictions(const Path& path, PredictionLayout layout) {
  const std::string extension = folded(path.extension().string());
  if (path.empty() || extension == ".csv" || extension == ".tsv")
    return std::make_unique<CsvWriter>(path, layout, extension == ".tsv" ? '\t' : ',');
  if (extension == ".npy") return std::make_unique<NpyWriter>(path, layout);
  if (extension == ".h5" || extension == ".hdf5")
    return std::make_unique<Hdf5Writer>(path, std::move(layout));
  refuse("--out: {} must end in .csv, .tsv, .npy, .h5 or .hdf5.", path.string());
}

}  // namespace lockstep::io
