#include "src/data/tokenizer/encoder.h"

#include <algorithm>

#include "io/encoding.h"

namespace lockstep {
namespace {

// Together these bound an encoder's memory to some 30 MB.
constexpr size_t kMostKnownWords = size_t{1} << 17;
constexpr size_t kLongestKnownWord = 48;

// Appends the added tokens in a text, and hands what lies between them to `encode_rest`.
template <class EncodeRest>
void around_added(const AddedTokens& added, std::string_view text, TokenIds& out,
                  const EncodeRest& encode_rest) {
  while (const std::optional<AddedTokens::Found> found = added.find(text)) {
    if (found->bytes.begin > 0) encode_rest(text.substr(0, found->bytes.begin));
    out.push_back(found->id);
    text.remove_prefix(found->bytes.end);
  }
  if (!text.empty()) encode_rest(text);
}

io::CharacterKind kind_at(std::string_view text, Index start) {
  text.remove_prefix(start);
  return io::kind_of(io::take_character(text));
}

}  // namespace

void Encoder::encode(std::string_view text, TokenIds& out) {
  around_added(tokenizer_.added_, text, out,
               [&](std::string_view rest) { encode_plain(rest, out); });
}

void Encoder::encode_plain(std::string_view text, TokenIds& out) {
  std::string normal;
  for (const std::string& form : tokenizer_.normal_forms_) {
    if (!std::ranges::all_of(text, isascii)) text = normal = io::normalized(text, form);
  }
  around_added(tokenizer_.added_once_normalized_, text, out,
               [&](std::string_view rest) { split(rest, 0, out); });
}

void Encoder::split(std::string_view text, size_t step, TokenIds& out) {
  if (step == splits_.size()) return encode_word(text, out);
  Tokenizer::Split& own = splits_[step];
  if (own.adds_prefix_space && !text.starts_with(' '))
    return split(" " + std::string(text), step, out);
  if (!own.pattern) return split(text, step + 1, out);
  for (Index done = 0, end = std::ssize(text); done < end;) {
    const Range match = own.pattern->find(text, done).value_or(Range{end, end});
    if (match.begin > done && !own.drops_the_rest)
      split(text.substr(done, match.begin - done), step + 1, out);
    if (!match.empty()) split(text.substr(match.begin, match.size()), step + 1, out);
    done = match.end;
  }
}

void Encoder::encode_word(std::string_view word, TokenIds& out) {
  if (word.size() > kLongestKnownWord) return tokenizer_.bpe_.encode(word, out);
  auto known = known_words_.find(word);
  if (known == known_words_.end()) {
    if (known_words_.size() == kMostKnownWords) known_words_.clear();
    known = known_words_.emplace(word, TokenIds()).first;
    tokenizer_.bpe_.encode(word, known->second);
  }
  out.insert(out.end(), known->second.begin(), known->second.end());
}

// No expression in use joins the end of a word to what follows, but for an apostrophe or an added
// token. Such a place is tried, by encoding its surroundings both whole and cut.
std::optional<Index> Encoder::find_cut(std::string_view text, Index least) {
  constexpr Index kReach = 2 * Tokenizer::kLongestAddedToken;
  int tries_left = 32;
  for (Index cut = std::ssize(text) - kReach - 1; cut > std::max(least, kReach); --cut) {
    cut = io::start_of_character(text, cut);
    const io::CharacterKind before = kind_at(text, io::start_of_character(text, cut - 1));
    if (before == io::CharacterKind::kSpace || before == kind_at(text, cut)) continue;
    const Index begin = io::start_of_character(text, std::max<Index>(0, cut - kReach));
    const Index end = io::start_of_character(text, cut + kReach);
    TokenIds whole;
    TokenIds halves;
    encode(text.substr(begin, end - begin), whole);
    encode(text.substr(begin, cut - begin), halves);
    encode(text.substr(cut, end - cut), halves);
    if (whole == halves) return cut;
    if (--tries_left == 0) break;
  }
  return {};
}

}  // namespace lockstep
