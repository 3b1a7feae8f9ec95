#pragma once

#include <memory>
#include <optional>

#include "io/array.h"
#include "src/data/examples/examples.h"
#include "src/data/vocabulary.h"

namespace lockstep {

struct TextSettings {
  TokenKind tokens = TokenKind::kWords;
  Index context = 0;
  Index min_count = 0;
  Index largest_vocabulary = 0;  // 0: no limit.
  TextFormat format;
  std::shared_ptr<const Tokenizer> tokenizer;  // For a new vocabulary. May be null.
  int threads = 1;
};

// A text as a row of token ids. A file of ids stays mapped.
class Corpus {
 public:
  // A file, a line of JSON Lines, an example, or of ids all up to an end-of-text token.
  struct Document {
    Range tokens;
    std::uint64_t fingerprint;  // It does not depend on the other documents.
  };

  // With no vocabulary, it makes one from this text. `examples` are those of the path, if it has
  // any.
  Corpus(const io::Path& path, const TextSettings& settings,
         std::shared_ptr<const Vocabulary> vocabulary, const Examples* examples = nullptr);

  const std::string& name() const { return name_; }
  Index size() const { return mapped_ ? mapped_->samples() : std::ssize(tokens_); }
  Index operator[](Index position) const;
  const std::shared_ptr<const Vocabulary>& vocabulary() const { return vocabulary_; }
  // A hash of the tokens, so gzip, line ends and the split into files make no difference.
  std::string digest() const;
  std::vector<const io::Array*> arrays() const {  // As in Dataset.
    return mapped_ ? std::vector{&*mapped_} : std::vector<const io::Array*>();
  }
  bool has_examples() const { return !is_counted_.empty(); }
  bool is_counted(Index position) const { return !has_examples() || is_counted_[position] != 0; }
  const std::vector<Document>& documents() const { return documents_; }
  unsigned kinds() const { return kinds_; }  // Bits of DataKind.
  std::string describe() const;

 private:
  void read_ids(const std::vector<io::Path>& files, bool is_text, const TextSettings& settings,
                const Examples* examples = nullptr);
  void add_to_document(std::uint64_t token);
  void end_document();
  void read_bytes(const std::vector<io::Path>& files);
  void read_words(const std::vector<io::Path>& files, const TextSettings& settings);

  std::string name_;
  TextFormat format_;
  unsigned kinds_ = 0;
  std::string remarks_;  // For the user.
  std::vector<Document> documents_;
  Document open_{};
  std::shared_ptr<const Vocabulary> vocabulary_;
  std::vector<std::uint32_t> tokens_;
  std::vector<std::uint8_t> is_counted_;
  std::optional<io::Array> mapped_;
};

// The tokens of a short text, such as a prompt. Ids are written as numbers.
std::vector<Index> tokens_in(std::string_view text, const Vocabulary& vocabulary);

}  // namespace lockstep
