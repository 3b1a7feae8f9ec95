#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include <memory>
#include "ops/base/text.h"

namespace lockstep {

class Tokenizer;

enum class TokenKind { kWords, kBytes, kIds };

inline constexpr std::array<Named<TokenKind>, 3> kTokenKinds{
    {{"words", TokenKind::kWords}, {"bytes", TokenKind::kBytes}, {"ids", TokenKind::kIds}}};

// The tokens of a language model, with their counts in the training text. Words are numbered from
// the most frequent. A byte or an id is its own number.
class Vocabulary {
 public:
  static constexpr std::string_view kUnknown = "<unk>";
  static constexpr std::string_view kLineEnd = "</s>";

  // For kWords, `words` must include kUnknown and kLineEnd. For other kinds it is empty.
  Vocabulary(TokenKind kind, std::vector<std::string> words, std::vector<Index> counts);

  // Ids that stand for the tokens of a tokenizer. There may be more, which only pad the model.
  Vocabulary(std::shared_ptr<const Tokenizer> tokenizer, std::vector<Index> counts);

  // Keeps at most `most` words (0: any number), which were seen at least `least` times.
  static Vocabulary of_commonest(const std::vector<std::string>& words,
                                 const std::vector<Index>& counts, Index least, Index most);

  TokenKind kind() const { return kind_; }
  Index size() const { return std::ssize(counts_); }
  const std::vector<std::string>& words() const { return words_; }
  const std::vector<Index>& counts() const { return counts_; }

  const std::shared_ptr<const Tokenizer>& tokenizer() const { return tokenizer_; }  // Or null.

  Index id_of(const std::string& word) const;
  // The token that pads the context before the start of a text.
  Index start() const { return start_; }

 private:
  TokenKind kind_;
  std::vector<std::string> words_;
  std::vector<Index> counts_;
  std::unordered_map<std::string, Index> ids_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  Index unknown_ = 0;
  Index start_ = 0;
};

}  // namespace lockstep
