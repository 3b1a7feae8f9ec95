#include "src/data/examples/examples.h"

#include "io/encoding.h"
#include "io/folders.h"
#include "io/json.h"
#include "io/text_file.h"
#include "src/data/tokenizer/encoder.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

std::string first_line_of(const io::Path& file, const std::string& encoding) {
  constexpr size_t kLongest = size_t{64} << 20;
  io::TextReader reader = io::open_text(file, encoding);
  std::string start;
  for (std::string piece; start.size() < kLongest && !(piece = reader.next()).empty();) {
    start += piece;
    if (trim(start).starts_with('[') || trim(start).find_first_of("\r\n") != std::string::npos)
      break;
  }
  return std::string(trim(start).substr(0, trim(start).find_first_of("\r\n")));
}

bool is_example(const std::string& line, const ExampleSettings& settings) {
  io::check_json_limits(line);
  const nlohmann::json row = io::parse_python_json(line, false);
  if (settings.only_text ||
      (settings.prefers_text && io::member(row, settings.format.field.c_str()).is_string()))
    return false;
  return row.contains("messages") || row.contains("conversations") ||
         row.contains("conversation") || (row.contains("prompt") && row.contains("completion")) ||
         (row.contains("instruction") && row.contains("output"));
}

// Empty if the helper is not needed.
std::vector<ExampleSource> sources_in(const io::Path& path, const ExampleSettings& settings) {
  std::vector<ExampleSource> sources;
  bool needs_helper = false;
  for (const io::Path& file : io::text_files_named_by(path).files) {
    const auto has = [&](const char* ending) {
      return (io::folded(file.filename().string()) + ".").find(ending) != std::string::npos;
    };
    ExampleSource& source = sources.emplace_back(ExampleSource{
        file, "", [file, encoding = settings.format.encoding] {
          std::string text;
          io::read_text(file, encoding, [&](std::string_view piece) { text += piece; });
          return text;
        }});
    if (has(".parquet.")) {
      source = {file, "parquet"};
    } else if (has(".csv.") || has(".tsv.")) {
      source.kind = "csv";
    } else if (has(".json") || has(".ndjson")) {
      const std::string line = first_line_of(file, settings.format.encoding);
      source.kind = line.starts_with('[') ? "array" : "lines";
      needs_helper |=
          source.kind == "lines" && io::blaming(file, [&] { return is_example(line, settings); });
    }
    needs_helper |= !source.kind.empty() && source.kind != "lines";
  }
  if (!needs_helper) return {};
  if (const auto plain = std::ranges::find(sources, "", &ExampleSource::kind);
      plain != sources.end())
    refuse("{} holds both tables of examples and the plain text {}. Name the files of one kind.",
           path.string(), plain->name);
  return sources;
}

class ExampleEncoder {
 public:
  ExampleEncoder(const Tokenizer& tokenizer, bool counts_all)
      : tokenizer_(tokenizer), encoder_(tokenizer), counts_all_(counts_all) {}

  void add(const Rendered& example) {
    const bool is_document = example.kind == "text";
    if (is_document && example.text.empty()) return;
    TokenIds ids = encode(example, std::ssize(example.text));
    std::vector<std::uint8_t> counts(ids.size(), is_document || counts_all_ ? 1 : 0);
    for (const Range answer : example.answers) {
      const Range tokens = tokens_of(example, answer, ids);
      std::ranges::fill(slice(std::span(counts), tokens), 1);
    }
    if (example.kind != "chat") encoder_.close(ids);
    counts.resize(ids.size(), 1);
    if (ids.size() < 2 || std::count(counts.begin() + 1, counts.end(), 1) == 0)
      refuse(
          "{} has no answer to learn: no turn of the assistant follows another. Mend it, or give "
          "--loss-on all.",
          example.place);
    has_answers |= !is_document;
    std::ranges::copy(ids, std::back_inserter(all.tokens));
    std::ranges::copy(counts, std::back_inserter(all.is_counted));
    all.ends.push_back(std::ssize(all.tokens));
  }

  Examples all;
  bool has_answers = false;

 private:
  TokenIds encode(const Rendered& example, Index bytes) {
    const std::string_view text = std::string_view(example.text).substr(0, bytes);
    TokenIds ids;
    example.kind == "chat" ? encoder_.encode(text, ids) : encoder_.encode_opened(text, ids);
    return ids;
  }

  // The tokens that overlap these bytes. A normalizer hides where a token came from, so each end is
  // found by encoding the text up to it.
  Range tokens_of(const Rendered& example, Range bytes, const TokenIds& ids) {
    const TokenIds before = encode(example, bytes.begin);
    const TokenIds through = encode(example, bytes.end);
    const auto [ours, theirs] = std::ranges::mismatch(ids, through);
    Range tokens{std::ranges::mismatch(ids, before).in1 - ids.begin(), ours - ids.begin()};
    if (ours == ids.end()) return tokens;
    // Some templates leave the end of the turn outside, and a model would then never learn to stop.
    const auto is_special = [&](TokenId id) { return tokenizer_.is_special(id); };
    const bool lacks_end =
        is_special(*ours) &&
        std::none_of(ids.begin() + std::min(tokens.begin, tokens.end), ours, is_special);
    if (theirs != through.end() || lacks_end) ++tokens.end;
    return tokens;
  }

  const Tokenizer& tokenizer_;
  Encoder encoder_;
  bool counts_all_;
};

}  // namespace

std::shared_ptr<const Examples> read_examples(const Job& job, const io::Path& path,
                                              const Tokenizer* tokenizer,
                                              const ExampleSettings& settings) {
  if (path.empty() || settings.format.field == kWholeLines) return nullptr;
  Examples examples;
  run_on_leader(job, [&] {
    if (tokenizer == nullptr) return;
    const std::vector<ExampleSource> sources = sources_in(path, settings);
    if (sources.empty()) return;
    ExampleEncoder encoder(*tokenizer, settings.counts_all);
    render(sources, *tokenizer, settings, [&](const Rendered& example) { encoder.add(example); });
    examples = std::move(encoder.all);
    if (!encoder.has_answers) examples.is_counted.clear();
    if (examples.ends.empty()) refuse("{} is empty: it holds no examples.", path.string());
  });
  job.broadcast(examples.tokens);
  job.broadcast(examples.ends);
  job.broadcast(examples.is_counted);
  return examples.ends.empty() ? nullptr : std::make_shared<Examples>(std::move(examples));
}

}  // namespace lockstep
