#include "src/data/tokenizer/bpe.h"

#include <queue>

#include "io/encoding.h"
#include "io/json.h"

namespace lockstep {
namespace {

constexpr int kSpelledCharacters = 256 + 68;

// Printable bytes of Latin-1 stand for themselves, and the other 68 follow from U+0100 on.
constexpr std::array<int, kSpelledCharacters> kByteOfCharacter = [] {
  std::array<int, kSpelledCharacters> bytes{};
  int next = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool prints = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    bytes[byte] = prints ? byte : -1;
    if (!prints) bytes[next++] = byte;
  }
  return bytes;
}();

std::uint64_t pair_key(TokenId left, TokenId right) { return std::uint64_t{left} << 32 | right; }

void check_plain_bpe(const nlohmann::json& model) {
  if (const nlohmann::json& type = io::member(model, "type"); !type.is_null() && type != "BPE")
    refuse("model.type is {}, and only BPE is built.", printable(type.dump()));
  const std::array<nlohmann::json, 4> unset{nullptr, false, 0, ""};
  for (const char* name : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const nlohmann::json& value = io::member(model, name);
    if (std::ranges::find(unset, value) == unset.end())
      refuse("model.{} is {}, and only plain BPE is built.", name, printable(value.dump()));
  }
}

}  // namespace

std::string spelling_of_byte(int byte) {
  return io::utf8_of(std::ranges::find(kByteOfCharacter, byte) - kByteOfCharacter.begin());
}

std::optional<std::string> bytes_spelled(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const char32_t character = io::take_character(spelling);
    if (character >= kSpelledCharacters || kByteOfCharacter[character] < 0) return {};
    bytes += static_cast<char>(kByteOfCharacter[character]);
  }
  return bytes;
}

TokenId token_id_in(const nlohmann::json& value) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() >= kMostTokenIds)
    refuse("{} is not a token id below the limit of {}.", printable(value.dump()),
           with_commas(kMostTokenIds));
  return value.get<TokenId>();
}

Bpe::Bpe(const nlohmann::json& model, bool is_of_bytes) : is_of_bytes_(is_of_bytes) {
  check_plain_bpe(model);
  takes_whole_words_ = io::member(model, "ignore_merges") == true;
  fuses_unknown_ = io::member(model, "fuse_unk") == true;
  const bool falls_back = io::member(model, "byte_fallback") == true;
  if (is_of_bytes && falls_back) refuse("model.byte_fallback after ByteLevel is not built.");
  const auto& vocabulary = model.at("vocab").get_ref<const nlohmann::json::object_t&>();
  ids_.reserve(vocabulary.size());
  for (const auto& [spelling, id] : vocabulary) {
    // No text can become a token with another spelling, unless it is an added token too.
    if (auto text = text_of(spelling)) ids_.emplace(std::move(*text), token_id_in(id));
  }
  for (int byte = 0; byte < 256 && (is_of_bytes || falls_back); ++byte) {
    const auto found = ids_.find(is_of_bytes ? std::string(1, static_cast<char>(byte))
                                             : fmt::format("<0x{:02X}>", byte));
    if (found != ids_.end()) ids_of_bytes_[byte] = found->second;
  }
  if (const nlohmann::json& unknown = io::member(model, "unk_token"); unknown.is_string()) {
    const auto named = ids_.find(unknown.get<std::string>());
    if (named != ids_.end()) {
      unknown_ = named->second;
    } else if (std::ranges::count(ids_of_bytes_, std::optional<TokenId>()) > 0) {
      refuse("model.unk_token is not in its vocabulary.");
    }
  }
  read_merges(model.at("merges"));
}

std::optional<std::string> Bpe::text_of(const std::string& spelling) const {
  return is_of_bytes_ ? bytes_spelled(spelling) : spelling;
}

std::optional<char> Bpe::fallback_byte(TokenId id) const {
  const auto* found = std::ranges::find(ids_of_bytes_, std::optional(id));
  if (is_of_bytes_ || found == ids_of_bytes_.end()) return {};
  return static_cast<char>(found - ids_of_bytes_.begin());
}

TokenIds Bpe::first_symbols(std::string_view word) const {
  TokenIds ids;
  ids.reserve(word.size());
  const auto of_byte = [&](unsigned char byte) { return ids_of_bytes_[byte]; };
  for (bool was_unknown = false; !word.empty();) {
    std::string_view rest = word;
    is_of_bytes_ ? rest.remove_prefix(1) : void(io::take_character(rest));
    const std::string_view unit = word.substr(0, word.size() - rest.size());
    word = rest;
    const auto found = is_of_bytes_ ? ids_.end() : ids_.find(unit);
    const bool is_known = found != ids_.end() || std::ranges::all_of(unit, [&](char byte) {
                            return of_byte(byte).has_value();
                          });
    if (found != ids_.end()) {
      ids.push_back(found->second);
    } else if (is_known) {
      for (const char byte : unit) ids.push_back(of_byte(byte).value_or(0));
    } else if (unknown_ && !(fuses_unknown_ && was_unknown)) {
      ids.push_back(*unknown_);
    }
    was_unknown = !is_known;
  }
  return ids;
}

void Bpe::read_merges(const nlohmann::json& merges) {
  merges_.reserve(merges.size());
  std::uint32_t rank = 0;
  for (const nlohmann::json& merge : merges) {
    const std::vector<std::string> halves = merge.is_string()
                                                ? split(merge.get<std::string>(), ' ')
                                                : merge.get<std::vector<std::string>>();
    const auto id_of = [&](const std::string& spelling) {
      const auto found = ids_.find(text_of(spelling).value_or(""));
      if (found == ids_.end())
        refuse("the merge {} is not of tokens in its vocabulary.", printable(merge.dump()));
      return found->second;
    };
    if (halves.size() != 2) refuse("the merge {} is not a pair.", printable(merge.dump()));
    merges_[pair_key(id_of(halves[0]), id_of(halves[1]))] = {rank++, id_of(halves[0] + halves[1])};
  }
}

const Bpe::Merge* Bpe::merge_of(TokenId left, TokenId right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void Bpe::encode(std::string_view word, TokenIds& out) const {
  if (const auto whole = takes_whole_words_ ? ids_.find(word) : ids_.end(); whole != ids_.end())
    return out.push_back(whole->second);
  struct Symbol {  // In a linked list. One that was merged away has no next.
    TokenId id;
    int previous;
    int next;
  };
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  for (const TokenId id : first_symbols(word)) {
    const int place = static_cast<int>(symbols.size());
    symbols.push_back({id, place - 1, place + 1});
  }
  const int end = static_cast<int>(symbols.size());
  const auto merge_at = [&](int left) {
    return left < 0 || symbols[left].next == end
               ? nullptr
               : merge_of(symbols[left].id, symbols[symbols[left].next].id);
  };
  using Candidate = std::pair<std::uint32_t, int>;  // The rank, and the left symbol.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto offer = [&](int left) {
    if (const Merge* merge = merge_at(left)) queue.emplace(merge->rank, left);
  };
  for (int left = 0; left < end; ++left) offer(left);
  while (!queue.empty()) {
    const auto [rank, left] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the two has changed since.
    Symbol& symbol = symbols[left];
    symbol = {merge->result, symbol.previous, std::exchange(symbols[symbol.next].next, end)};
    if (symbol.next < end) symbols[symbol.next].previous = left;
    offer(symbol.previous);
    offer(left);
  }
  for (int place = 0; place < end; place = symbols[place].next) out.push_back(symbols[place].id);
}

}  // namespace lockstep
