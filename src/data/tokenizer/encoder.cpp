#include "src/data/tokenizer/encoder.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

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

void Encoder::encode(std::string_view text, TokenIds& out, bool continues) {
  const Place start = continues ? Place::kContinued : Place::kStart;
  around_added(tokenizer_.added_, text, out, [&](std::string_view plain) {
    const Place place = plain.data() == text.data() ? start : Place::kInside;
    const std::string normal = tokenizer_.normalized(plain, place == Place::kContinued);
    around_added(tokenizer_.added_once_normalized_, normal, out, [&](std::string_view rest) {
      split(rest, 0, rest.data() == normal.data() ? place : Place::kInside, out);
    });
  });
}

void Encoder::encode_opened(std::string_view text, TokenIds& out) {
  const TokenIds& opening = tokenizer_.opening();
  const Index first = std::ssize(out);
  encode(text, out);
  if (std::mismatch(opening.begin(), opening.end(), out.begin() + first, out.end()).first !=
      opening.end())
    out.insert(out.begin() + first, opening.begin(), opening.end());
}

void Encoder::close(TokenIds& ids, size_t first) const {
  const std::optional<TokenId> end = tokenizer_.end_of_text();
  if (end && ids.size() > first && ids.back() == end) return;
  std::ranges::copy(tokenizer_.closing(), std::back_inserter(ids));
  if (end && (tokenizer_.closing().empty() || ids.back() != end)) ids.push_back(*end);
}

void Encoder::split(std::string_view text, size_t step, Place place, TokenIds& out) {
  using enum Tokenizer::Prefix;
  if (step == tokenizer_.splits_.size()) return encode_word(text, out);
  const Tokenizer::Split& own = tokenizer_.splits_[step];
  std::string changed;
  if (own.space != " ") text = changed = boost::replace_all_copy(std::string(text), " ", own.space);
  const bool gets_space = own.prefix == kAlways ? place != Place::kContinued
                                                : own.prefix == kFirst && place == Place::kStart;
  if (gets_space && !text.starts_with(own.space)) text = changed = own.space + std::string(text);
  if (!own.pattern) return split(text, step + 1, place, out);
  const auto go_on = [&](Range piece) {
    if (!piece.empty())
      split(text.substr(piece.begin, piece.size()), step + 1,
            piece.begin == 0 ? place : Place::kInside, out);
  };
  for (Index done = 0, end = std::ssize(text); done < end;) {
    const Range match = own.pattern->find(text, done).value_or(Range{end, end});
    if (!own.drops_the_rest) go_on({done, match.begin});
    go_on(match);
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
    encode(text.substr(cut, end - cut), halves, true);
    if (whole == halves) return cut;
    if (--tries_left == 0) break;
  }
  return {};
}

}  // namespace lockstep
