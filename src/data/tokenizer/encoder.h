#pragma once

#include "src/data/tokenizer/tokenizer.h"

namespace lockstep {

// Turns valid UTF-8 into token ids. It remembers common words, so each thread needs its own.
class Encoder {
 public:
  explicit Encoder(const Tokenizer& tokenizer)
      : tokenizer_(tokenizer), splits_(tokenizer.splits_) {}

  // Appends the ids of the text alone, without the tokenizer's opening and closing.
  void encode(std::string_view text, TokenIds& out);

  // Looks back from the end of the text for a place, not before `least`, at which it can be cut
  // with no change to its ids, whatever follows.
  std::optional<Index> find_cut(std::string_view text, Index least);

 private:
  void encode_plain(std::string_view text, TokenIds& out);
  void split(std::string_view text, size_t step, TokenIds& out);
  void encode_word(std::string_view word, TokenIds& out);

  const Tokenizer& tokenizer_;
  std::vector<Tokenizer::Split> splits_;
  TextMap<TokenIds> known_words_;
};

}  // namespace lockstep
