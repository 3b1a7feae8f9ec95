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
  explicit Bpe(const nlohmann::json& model);

  const TextMap<TokenId>& ids() const { return ids_; }  // By the bytes of the token.

  // Appends the tokens of a word. That takes n log n steps for n bytes.
  void encode(std::string_view word, TokenIds& out) const;

 private:
  struct Merge {
    std::uint32_t rank;
    TokenId result;
  };

  void read_merges(const nlohmann::json& merges);
  const Merge* merge_of(TokenId left, TokenId right) const;

  TextMap<TokenId> ids_;
  std::array<std::optional<TokenId>, 256> ids_of_bytes_;  // A byte with none is left out.
  std::unordered_map<std::uint64_t, Merge> merges_;
  bool takes_whole_words_ = false;  // A word that is a token is not merged.
};

}  // namespace lockstep
