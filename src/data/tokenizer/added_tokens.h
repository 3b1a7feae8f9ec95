#pragma once

#include <bitset>

#include "src/data/tokenizer/bpe.h"

namespace lockstep {

// Tokens such as <|endoftext|>, which are taken out of a text before it is cut into words.
class AddedTokens {
 public:
  struct Token {
    TokenId id = 0;
    bool strips_left = false;  // It swallows the white space on that side.
    bool strips_right = false;
  };
  struct Found {
    Range bytes;
    TokenId id;
  };

  void add(std::string_view text, Token token);
  // The leftmost, and of those the longest.
  std::optional<Found> find(std::string_view text) const;

 private:
  static std::uint64_t edge(size_t node, unsigned char byte) { return node << 8 | byte; }

  // A trie, whose root is node 0.
  std::vector<std::optional<Token>> nodes_{std::nullopt};
  std::unordered_map<std::uint64_t, size_t> children_;
  std::bitset<256> first_bytes_;
};

}  // namespace lockstep
