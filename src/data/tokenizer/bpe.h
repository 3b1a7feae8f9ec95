#pragma once

#include <array>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ops/base/types.h"

namespace lockstep {

using TokenId = std::uint32_t;
using TokenIds = std::vector<TokenId>;

constexpr TokenId kMostTokenIds = TokenId{1} << 22;

// A map from text that can be asked with a view.
struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;  // NOLINT(readability-identifier-naming): the standard's name.
};
template <class T>
using TextMap = std::unordered_map<std::string, T, TextHash, std::equal_to<>>;

// A byte-level vocabulary spells each byte as a printable character.
std::string spelling_of_byte(int byte);
// Nothing, if the spelling has a character that stands for no byte.
std::optional<std::string> bytes_spelled(std::string_view spelling);

TokenId token_id_in(const nlohmann::json& value);

// Byte-pair encoding: the "model" of a tokenizer.json.
class Bpe {
 public:
  // Unless it `is_of_bytes`, it starts from characters, as SentencePiece does.
  Bpe(const nlohmann::json& model, bool is_of_bytes);

  const TextMap<TokenId>& ids() const { return ids_; }  // By the text that the token matches.
  // The byte that a token such as <0x0A> stands for.
  std::optional<char> fallback_byte(TokenId id) const;

  // Appends the tokens of a word. That takes n log n steps for n bytes.
  void encode(std::string_view word, TokenIds& out) const;

 private:
  struct Merge {
    std::uint32_t rank;
    TokenId result;
  };

  std::optional<std::string> text_of(const std::string& spelling) const;
  TokenIds first_symbols(std::string_view word) const;
  void read_merges(const nlohmann::json& merges);
  const Merge* merge_of(TokenId left, TokenId right) const;

  TextMap<TokenId> ids_;
  bool is_of_bytes_;
  std::array<std::optional<TokenId>, 256> ids_of_bytes_;
  std::optional<TokenId> unknown_;  // Without it, what has no token is left out.
  bool fuses_unknown_ = false;
  std::unordered_map<std::uint64_t, Merge> merges_;
  bool takes_whole_words_ = false;  // A word that is a token is not merged.
};

}  // namespace lockstep
