#include "src/data/documents.h"

#include <boost/algorithm/string/replace.hpp>

#include "io/json.h"
#include "io/source.h"
#include "io/text_file.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep {
namespace {

constexpr size_t kLongestDocument = size_t{64} << 20;

// A first line that is longer than what is looked at must at least start as an object does.
bool holds_json_lines(const io::Path& path, const std::string& encoding) {
  io::TextReader reader = io::open_text(path, encoding);
  const std::string start = reader.next();
  const std::string_view text = trim(start);
  const std::string name = path.filename();
  const bool is_named_so =
      name.find(".json") != std::string::npos || name.find(".ndjson") != std::string::npos;
  if (is_named_so && text.starts_with('['))
    refuse("{} holds one JSON array. Save it as JSON Lines, with one object on each line.",
           path.string());
  if (is_named_so || !text.starts_with('{')) return is_named_so;
  const size_t end = text.find_first_of("\r\n");
  const bool is_cut = end == std::string_view::npos && !reader.has_ended();
  return is_cut ? trim(text.substr(1)).starts_with('"')
                : io::parse_python_json(text.substr(0, end), false).is_object();
}

std::string document_in(const std::string& line, const std::string& field, const io::Path& path,
                        Index number) {
  try {
    io::check_json_limits(line);
  } catch (const Error& error) {
    refuse("{} line {}: {}", path.string(), number, error.what());
  }
  const nlohmann::json object = io::parse_python_json(line, false);
  if (!object.is_object()) refuse("{} line {} is not a whole JSON object.", path.string(), number);
  const auto found = object.find(field);
  if (found == object.end() || !found->is_string()) {
    if (object.contains("messages") || object.contains("conversations"))
      refuse(
          "{} line {} is a chat. Chats need a model with a tokenizer, no --text-field, and a file "
          "of only chats whose name ends in .jsonl.",
          path.string(), number);
    std::vector<std::string> texts;
    for (const auto& [name, value] : object.items()) {
      if (value.is_string()) texts.push_back(name);
    }
    refuse(
        R"({} line {} has no text in the field "{}". Name the right one with --text-field. That line has text in {}.)",
        path.string(), number, printable(field),
        texts.empty() ? "none" : printable(join(texts, ", ")));
  }
  return *found;
}

}  // namespace

bool read_json_lines(const io::Path& path, const TextFormat& format,
                     const std::function<void(std::string)>& take) {
  if (format.field == kWholeLines || !holds_json_lines(path, format.encoding)) return false;
  std::string line;
  Index number = 1;
  const auto end_line = [&] {
    if (!trim(line).empty()) take(document_in(line, format.field, path, number));
    line.clear();
    ++number;
  };
  io::read_text(path, format.encoding, [&](std::string_view piece) {
    for (const char byte : piece) byte == '\n' ? end_line() : line.push_back(byte);
    if (line.size() > kLongestDocument)
      refuse("{} line {} is longer than the limit of {}.", path.string(), number,
             format_bytes(kLongestDocument));
  });
  end_line();
  return true;
}

bool read_documents(const io::Path& path, const TextFormat& format,
                    const std::function<void(std::string_view)>& take,
                    const std::function<void()>& end_document) {
  const bool is_json_lines = read_json_lines(path, format, [&](const std::string& document) {
    std::string text = boost::replace_all_copy(document, "\r\n", "\n");
    std::ranges::replace(text, '\r', '\n');
    take(text.ends_with('\n') ? text : text + '\n');
    end_document();
  });
  if (is_json_lines) return true;
  io::read_text(path, format.encoding, take);
  end_document();
  return false;
}

}  // namespace lockstep
