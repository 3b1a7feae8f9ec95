#include "src/data/corpus.h"

#include <utility>

#include "io/encoding.h"
#include "io/folders.h"
#include "io/token_writer.h"
#include "ops/base/digest.h"
#include "ops/base/error.h"
#include "ops/random.h"
#include "src/data/data_kind.h"
#include "src/data/tokenizer/encoder.h"
#include "src/data/tokenizer/tokenize.h"
#include "src/job/flag_value.h"

namespace lockstep {
namespace {

constexpr Index kLargestVocabulary = Index{1} << 27;
constexpr size_t kLongestWord = 1000;

// Words end at ASCII white space or a no-break space. A line with words ends with kLineEnd.
template <class Take>
class WordSplitter {
 public:
  WordSplitter(std::string name, const Take& take) : name_(std::move(name)), take_(take) {}

  void add(std::string_view text) {
    for (const char byte : text) {
      if (byte == '\xa0' && word_.ends_with('\xc2')) {
        word_.pop_back();
      } else if (byte != ' ' && (byte < '\t' || byte > '\r')) {
        word_ += byte;
        if (word_.size() <= kLongestWord) continue;
        refuse(
            "{}: line {} has a word of over {} bytes. For text without spaces use --tokens bytes.",
            name_, line_, with_commas(kLongestWord));
      }
      if (!word_.empty()) take_(word_);
      line_has_words_ |= !word_.empty();
      word_.clear();
      if (byte != '\n') continue;
      if (std::exchange(line_has_words_, false)) take_(line_end_);
      ++line_;
    }
  }

  void end_line() {
    if (line_has_words_ || !word_.empty()) add("\n");
  }

 private:
  std::string name_;
  const Take& take_;
  std::string word_;
  std::string line_end_{Vocabulary::kLineEnd};
  Index line_ = 1;
  bool line_has_words_ = false;
};

// A limit of 0 stands for the largest vocabulary.
template <class Take>
void for_each_id(const io::Array& ids, Index limit, const Take& take) {
  if (ids.sample_size() != 1 || ids.type().kind == io::ElementType::Kind::kFloat) {
    refuse("{} holds {} of shape {}, not one row of token ids. Other samples need labels.",
           ids.name(), ids.type().name(), format_shape(ids.sample_shape()));
  }
  const Index end = limit > 0 ? limit : kLargestVocabulary;
  for (Index position = 0; position < ids.samples(); ++position) {
    double id = 0;
    ids.read(position, std::span(&id, 1));
    if (id < 0 || id >= static_cast<double>(end)) {
      refuse("{}: token {} (counting from 0) is {}, which is out of range: ids run from 0 to {}.",
             ids.name(), position, id, with_commas(end - 1));
    }
    take(static_cast<TokenId>(id));
  }
}

bool is_npy(const io::Path& file) { return io::Source(file).peek(6) == "\x93NUMPY"; }

bool has_header_of_ids(const io::Path& file) {
  return is_npy(file) || io::has_token_header(io::Source(file).peek(4));
}

}  // namespace

Corpus::Corpus(const io::Path& path, const TextSettings& settings,
               std::shared_ptr<const Vocabulary> vocabulary, const Examples* examples)
    : name_(path.string()), format_(settings.format), vocabulary_(std::move(vocabulary)) {
  if (examples != nullptr) {
    read_ids({}, true, settings, examples);
    return;
  }
  const auto [files, left_out] = io::text_files_named_by(path);
  const bool has_ids = has_header_of_ids(files.front());
  const bool tokenizes =
      vocabulary_ ? vocabulary_->tokenizer() != nullptr : settings.tokenizer != nullptr;
  const TokenKind kind = vocabulary_            ? vocabulary_->kind()
                         : has_ids || tokenizes ? TokenKind::kIds
                                                : settings.tokens;
  if (kind == TokenKind::kIds) {
    const bool is_bare = settings.tokens == TokenKind::kIds || files.front().extension() == ".bin";
    read_ids(files, tokenizes && !has_ids && !is_bare, settings);
  } else if (has_ids) {
    refuse("{} holds token ids, and the model takes text.", name_);
  } else if (kind == TokenKind::kBytes) {
    read_bytes(files);
  } else {
    read_words(files, settings);
  }
  if ((kinds_ & kJsonLinesData) != 0)
    remarks_ += fmt::format(R"(; JSON Lines, field "{}")", printable(format_.field));
  if (format_.field == kWholeLines) kinds_ |= kJsonLinesData;
  if (files.size() > 1) remarks_ += "; " + count_of(std::ssize(files), "file");
  if (!left_out.empty()) remarks_ += "; left out " + printable(join(left_out, ", "));
  if (size() == 0) refuse("{} is empty: it holds no {}.", name_, name_in(kTokenKinds, kind));
}

Index Corpus::operator[](Index position) const {
  if (!mapped_) return tokens_[position];
  double id = 0;
  mapped_->read(position, std::span(&id, 1));
  // All were in range at the start, and kernels rely on that.
  if (id < 0 || id >= static_cast<double>(vocabulary_->size())) mapped_->fail_as_changed();
  return static_cast<Index>(id);
}

void Corpus::add_to_document(std::uint64_t token) {
  ++open_.tokens.end;
  open_.fingerprint = Key(open_.fingerprint).bits(token);
}

void Corpus::end_document() {
  if (!open_.tokens.empty())
    documents_.push_back(std::exchange(open_, {{open_.tokens.end, open_.tokens.end}}));
}

std::string Corpus::describe() const {
  return mapped_ ? mapped_->describe()
                 : fmt::format("{}: {}{}", name_, count_of(size(), "token"), remarks_);
}

void Corpus::read_ids(const std::vector<io::Path>& files, bool is_text,
                      const TextSettings& settings, const Examples* examples) {
  const std::shared_ptr<const Tokenizer> tokenizer =
      vocabulary_ ? vocabulary_->tokenizer() : settings.tokenizer;
  Index limit = vocabulary_ ? vocabulary_->size() : settings.largest_vocabulary;
  if (tokenizer && limit == 0) limit = tokenizer->size();
  if (tokenizer && limit < tokenizer->size())
    refuse("--vocab-size {} is less than the {} of the tokenizer.", limit,
           count_of(tokenizer->size(), "token"));
  std::vector<Index> counts(limit);
  const std::optional<TokenId> end = tokenizer ? tokenizer->end_of_text() : std::nullopt;
  const auto take = [&](TokenId id) {
    counts.resize(std::max(counts.size(), static_cast<size_t>(id) + 1));
    ++counts[id];
    add_to_document(id);
    if (id == end && !is_text) end_document();
  };
  // A chat has an end-of-text token after each turn, so in a text those do not end a document.
  const auto take_text = [&](const TokenIds& ids, const std::vector<Index>& ends) {
    auto next = ends.begin();
    for (Index count = 0; const TokenId id : ids) {
      take(tokens_.emplace_back(id));
      for (++count; next != ends.end() && *next <= count; ++next) end_document();
    }
  };
  if (examples != nullptr) {
    take_text(examples->tokens, examples->ends);
    is_counted_ = examples->is_counted;
    kinds_ = kTokenizedData | kJsonLinesData | (has_examples() ? kExampleData : 0U);
    remarks_ = " in " + count_of(std::ssize(documents_), has_examples() ? "example" : "document");
    if (has_examples())
      remarks_ += "; the loss covers " + with_commas(std::ranges::count(is_counted_, 1));
  } else if (is_text) {
    const Tokenized found = tokenize(*tokenizer, files, format_, settings.threads,
                                     [&](const Encoded& some) { take_text(some.ids, some.ends); });
    kinds_ = kTokenizedData | (found.had_json_lines ? kJsonLinesData : 0U);
    remarks_ = " in " + found.describe(*tokenizer);
  } else {
    if (files.size() > 1) refuse("{} is several files, and token ids must be in one.", name_);
    if (const std::string mark = io::TokenWriter::tokenizer_of(files.front());
        tokenizer && !mark.empty() && mark != tokenizer->mark())
      refuse(
          "{} was made with another tokenizer than the model's. Tokenize its text again, with the "
          "model's folder.",
          name_);
    mapped_.emplace(is_npy(files.front()) ? io::load_array(files.front())
                                          : io::load_token_file(files.front()));
    for_each_id(*mapped_, limit, take);
    kinds_ = kIdData;
  }
  end_document();
  if (!vocabulary_) vocabulary_ = std::make_shared<Vocabulary>(tokenizer, std::move(counts));
}

void Corpus::read_bytes(const std::vector<io::Path>& files) {
  std::vector<Index> counts(256);
  const auto take = [&](std::string_view text) {
    for (const unsigned char byte : text) {
      ++counts[tokens_.emplace_back(byte)];
      add_to_document(byte);
    }
  };
  kinds_ = kByteData;
  for (const io::Path& file : files) {
    if (read_documents(file, format_, take, [&] { end_document(); })) kinds_ |= kJsonLinesData;
  }
  if (!vocabulary_)
    vocabulary_ =
        std::make_shared<Vocabulary>(Vocabulary(TokenKind::kBytes, {}, std::move(counts)));
}

// Words are first numbered as they come, since their counts are known only at the end.
void Corpus::read_words(const std::vector<io::Path>& files, const TextSettings& settings) {
  std::unordered_map<std::string, std::uint32_t> numbers;
  std::vector<std::string> words;
  std::vector<Index> counts;
  const auto take = [&](const std::string& word) {
    const auto [entry, is_new] = numbers.try_emplace(word, words.size());
    if (is_new) {
      words.push_back(word);
      counts.push_back(0);
    }
    ++counts[tokens_.emplace_back(entry->second)];
    add_to_document(hash_of(word));
  };
  kinds_ = kWordData;
  for (const io::Path& file : files) {
    WordSplitter splitter(file.string(), take);
    const auto end = [&] {
      splitter.end_line();
      end_document();
    };
    if (read_documents(
            file, format_, [&](std::string_view text) { splitter.add(text); }, end))
      kinds_ |= kJsonLinesData;
  }
  if (tokens_.empty()) return;
  if (!vocabulary_) {
    vocabulary_ = std::make_shared<Vocabulary>(
        Vocabulary::of_commonest(words, counts, settings.min_count, settings.largest_vocabulary));
  }
  std::vector<std::uint32_t> ids(words.size());
  for (size_t i = 0; i < words.size(); ++i) ids[i] = vocabulary_->id_of(words[i]);
  for (std::uint32_t& token : tokens_) token = ids[token];
}

std::string Corpus::digest() const {
  if (mapped_) return mapped_->digest();
  Digest digest;
  for (const std::string& word : vocabulary_->words()) digest.add(word).add("\n");
  if (has_examples()) digest.add(std::as_bytes(std::span(is_counted_)));
  return digest.add(std::as_bytes(std::span(tokens_))).hex();
}

std::vector<Index> tokens_in(std::string_view text, const Vocabulary& vocabulary) {
  if (const auto& tokenizer = vocabulary.tokenizer()) {
    if (io::utf8_prefix(text) < text.size()) refuse("it is not UTF-8.");
    TokenIds ids;
    Encoder(*tokenizer).encode_opened(text, ids);
    return {ids.begin(), ids.end()};
  }
  std::vector<Index> tokens;
  if (vocabulary.kind() == TokenKind::kBytes) {
    for (const unsigned char byte : text) tokens.push_back(byte);
    return tokens;
  }
  const auto take = [&](const std::string& word) {
    if (vocabulary.kind() == TokenKind::kWords) return tokens.push_back(vocabulary.id_of(word));
    if (word != Vocabulary::kLineEnd)
      tokens.push_back(cli::parse_whole(word, 0, vocabulary.size() - 1));
  };
  WordSplitter splitter("the text", take);
  splitter.add(text);
  splitter.add(" ");
  return tokens;
}

}  // namespace lockstep
