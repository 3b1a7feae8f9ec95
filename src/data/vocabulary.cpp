#include "src/data/vocabulary.h"

#include <algorithm>

#include "ops/base/error.h"
#include "src/data/tokenizer/tokenizer.h"

namespace lockstep {

Vocabulary::Vocabulary(TokenKind kind, std::vector<std::string> words, std::vector<Index> counts)
    : kind_(kind),
      words_(std::move(words)),
      counts_(std::move(counts)),
      start_(kind == TokenKind::kBytes ? '\n' : 0) {
  if (kind == TokenKind::kBytes && size() != 256)
    refuse("its vocabulary of bytes does not have 256.");
  if (kind != TokenKind::kWords) return;
  ids_.reserve(words_.size());
  for (Index id = 0; id < std::ssize(words_); ++id) ids_.emplace(words_[id], id);
  if (words_.size() != counts_.size() || !ids_.contains(std::string(kUnknown)) ||
      !ids_.contains(std::string(kLineEnd))) {
    refuse("its vocabulary is incomplete.");
  }
  unknown_ = id_of(std::string(kUnknown));
  start_ = id_of(std::string(kLineEnd));
}

Vocabulary::Vocabulary(std::shared_ptr<const Tokenizer> tokenizer, std::vector<Index> counts)
    : Vocabulary(TokenKind::kIds, {}, std::move(counts)) {
  tokenizer_ = std::move(tokenizer);
  if (!tokenizer_) return;
  start_ = tokenizer_->end_of_text().value_or(0);
  if (tokenizer_->size() > size())
    refuse("the tokenizer has {}, and the model has room for only {}.",
           count_of(tokenizer_->size(), "token"), with_commas(size()));
}

Vocabulary Vocabulary::of_commonest(const std::vector<std::string>& words,
                                    const std::vector<Index>& counts, Index least, Index most) {
  // Counts are negated, so that the commonest sort first, and equal ones by their spelling.
  using Entry = std::pair<Index, std::string_view>;
  Entry unknown{0, kUnknown};
  Entry line_end{0, kLineEnd};
  std::vector<Entry> entries;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] == kLineEnd) {
      line_end.first -= counts[i];
    } else if (words[i] == kUnknown || counts[i] < least) {
      unknown.first -= counts[i];
    } else {
      entries.emplace_back(-counts[i], words[i]);
    }
  }
  std::ranges::sort(entries);
  for (; most > 0 && std::ssize(entries) + 2 > most; entries.pop_back())
    unknown.first += entries.back().first;
  if (entries.empty()) refuse("--min-count {} leaves no word of the training text.", least);
  for (const Entry& special : {unknown, line_end})
    entries.insert(std::ranges::lower_bound(entries, special), special);
  std::vector<std::string> kept(entries.size());
  std::vector<Index> kept_counts(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    kept[i] = entries[i].second;
    kept_counts[i] = -entries[i].first;
  }
  return {TokenKind::kWords, std::move(kept), std::move(kept_counts)};
}

Index Vocabulary::id_of(const std::string& word) const {
  const auto found = ids_.find(word);
  return found == ids_.end() ? unknown_ : found->second;
}

}  // namespace lockstep
