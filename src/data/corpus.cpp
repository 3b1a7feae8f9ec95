#include "src/data/corpus.h"

#include <utility>

#include "io/digest.h"
#include "io/text_file.h"
#include "ops/base/error.h"
#include "src/data/documents.h"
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

 private:
  std::string name_;
  const Take& take_;
  std::string word_;
  std::string line_end_{Vocabulary::kLineEnd};
  Index line_ = 1;
  bool line_has_words_ = false;
};

}  // namespace

Corpus::Corpus(const io::Path& path, const TextSettings& settings,
               std::shared_ptr<const Vocabulary> vocabulary)
    : name_(path.string()),
      field_(settings.as_stored ? kWholeLines : settings.field),
      vocabulary_(std::move(vocabulary)) {
  const std::vector<io::Path> files = io::files_named_by(path);
  const std::string start = io::Source(files.front()).peek(6);
  const bool is_npy = start == "\x93NUMPY";
  const bool has_ids = is_npy || io::has_token_header(start);
  const TokenKind kind = vocabulary_ ? vocabulary_->kind()
                         : has_ids   ? TokenKind::kIds
                                     : settings.tokens;
  if (kind == TokenKind::kIds) {
    if (files.size() > 1) refuse("{} is several files, and token ids must be in one.", name_);
    mapped_.emplace(is_npy ? io::load_array(files.front()) : io::load_token_file(files.front()));
    read_ids(vocabulary_ ? vocabulary_->size() : settings.largest_vocabulary);
  } else if (has_ids) {
    refuse("{} holds token ids, and the model takes text.", name_);
  } else if (kind == TokenKind::kBytes) {
    read_bytes(files);
  } else {
    read_words(files, settings);
  }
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

void Corpus::read_file(const io::Path& file, const std::function<void(std::string_view)>& take) {
  had_json_lines_ |= read_documents(file, field_, take);
}

std::string Corpus::describe() const {
  if (mapped_) return mapped_->describe();
  return fmt::format(
      "{}: {}{}", name_, count_of(size(), "token"),
      had_json_lines_ ? fmt::format(R"(; JSON Lines, field "{}")", printable(field_)) : "");
}

void Corpus::read_ids(Index limit) {
  if (mapped_->sample_size() != 1 || mapped_->type().kind == io::ElementType::Kind::kFloat) {
    refuse("{} holds {} of shape {}, not one row of token ids. Other samples need labels.", name_,
           mapped_->type().name(), format_shape(mapped_->sample_shape()));
  }
  const Index end = limit > 0 ? limit : kLargestVocabulary;
  std::vector<Index> counts(limit);
  for (Index position = 0; position < size(); ++position) {
    double id = 0;
    mapped_->read(position, std::span(&id, 1));
    if (id < 0 || id >= static_cast<double>(end)) {
      refuse("{}: token {} (counting from 0) is {}, which is out of range: ids run from 0 to {}.",
             name_, position, id, with_commas(end - 1));
    }
    counts.resize(std::max(counts.size(), static_cast<size_t>(id) + 1));
    ++counts[static_cast<size_t>(id)];
  }
  if (!vocabulary_)
    vocabulary_ = std::make_shared<Vocabulary>(Vocabulary(TokenKind::kIds, {}, std::move(counts)));
}

void Corpus::read_bytes(const std::vector<io::Path>& files) {
  std::vector<Index> counts(256);
  for (const io::Path& file : files) {
    read_file(file, [&](std::string_view text) {
      for (const unsigned char byte : text) ++counts[tokens_.emplace_back(byte)];
    });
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
  };
  for (const io::Path& file : files) {
    WordSplitter splitter(file.string(), take);
    read_file(file, [&](std::string_view text) { splitter.add(text); });
    splitter.add("\n");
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
  io::Digest digest;
  for (const std::string& word : vocabulary_->words()) digest.add(word).add("\n");
  return digest.add(std::as_bytes(std::span(tokens_))).hex();
}

std::vector<Index> tokens_in(std::string_view text, const Vocabulary& vocabulary) {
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
