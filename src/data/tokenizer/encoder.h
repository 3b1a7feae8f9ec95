#pragma once

#include "src/data/tokenizer/tokenizer.h"

namespace lockstep {

// Turns valid UTF-8 into token ids. It remembers common words, so each thread needs its own.
class Encoder {
 public:
  explicit Encoder(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  // Appends the ids of the text alone, without the tokenizer's opening and closing. A text that
  // `continues` an earlier one gets no space before it.
  void encode(std::string_view text, TokenIds& out, bool continues = false);
  // With the opening, unless the text has it already, as one from a chat template does.
  void encode_opened(std::string_view text, TokenIds& out);
  // Appends the closing and the end-of-text token, unless the ids from `first` on end so already.
  void close(TokenIds& ids, size_t first = 0) const;

  // Looks back from the end of the text for a place, not before `least`, at which it can be cut
  // with no change to its ids, whatever follows.
  std::optional<Index> find_cut(std::string_view text, Index least);

 private:
  enum class Place { kStart, kInside, kContinued };

  void split(std::string_view text, size_t step, Place place, TokenIds& out);
  void encode_word(std::string_view word, TokenIds& out);

  const Tokenizer& tokenizer_;
  TextMap<TokenIds> known_words_;
};

}  // namespace lockstep
