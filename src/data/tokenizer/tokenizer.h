#pragma once

#include <map>
#include <set>

#include "io/file.h"
#include "src/data/tokenizer/added_tokens.h"
#include "src/data/tokenizer/pattern.h"

namespace lockstep {

using TextFiles = std::map<std::string, std::string>;  // Their contents, by name.

// All but the first may be absent. They are kept as they are, so that an export has them too.
inline constexpr std::array kTokenizerFiles{"tokenizer.json",          "tokenizer_config.json",
                                            "special_tokens_map.json", "added_tokens.json",
                                            "chat_template.jinja",     "chat_template.json"};

// A BPE tokenizer of Hugging Face. It does not change, so threads may share it.
class Tokenizer {
 public:
  static constexpr Index kLongestAddedToken = 256;

  // Refuses a setting that is not built, by its name. `name` is that of tokenizer.json. Added
  // tokens from `most_ids` on are left out: Gemma 3 has one that its text models lack.
  Tokenizer(TextFiles files, const std::string& name, Index most_ids = kMostTokenIds);
  // Takes a tokenizer.json, or the folder that holds one.
  static std::shared_ptr<const Tokenizer> read(const io::Path& path,
                                               Index most_ids = kMostTokenIds);

  const TextFiles& files() const { return files_; }
  std::string digest() const;
  // A few digits that tell vocabularies apart, whatever tokens were added to them.
  const std::string& mark() const { return mark_; }
  bool is_special(Index id) const { return special_ids_.contains(id); }
  Index size() const { return std::ssize(bytes_); }
  std::optional<TokenId> end_of_text() const { return end_of_text_; }
  // What it puts before and after every text, such as Llama 3's <|begin_of_text|>.
  const TokenIds& opening() const { return opening_; }
  const TokenIds& closing() const { return closing_; }
  // They may be part of a character. There are none for an id that only pads a model's vocabulary.
  std::string_view bytes_of(Index id) const {
    return id < size() ? std::string_view(bytes_[id]) : std::string_view();
  }

 private:
  friend class Encoder;

  enum class Prefix { kNever, kFirst, kAlways };

  struct Normalizer {
    std::string type;  // A normal form, Prepend or Replace.
    std::string from;
    std::string to;
  };

  // A step of pre-tokenization. Each match is a word, and so is what lies between two.
  struct Split {
    std::optional<Pattern> pattern;
    bool drops_the_rest = false;
    Prefix prefix = Prefix::kNever;  // Where a text gets a space before it.
    std::string space = " ";         // What spaces become.
  };

  Tokenizer(const nlohmann::json& json, const nlohmann::json& settings, Index most_ids);
  std::string normalized(std::string_view text, bool continues) const;
  void follow_class(const nlohmann::json& settings);
  void read_normalizer(const nlohmann::json& json);
  void read_pre_tokenizer(const nlohmann::json& json);
  void read_post_processor(const nlohmann::json& json);
  void read_added_tokens(const nlohmann::json& tokens, bool splits_special, Index most_ids);
  void find_end_of_text(const nlohmann::json& added, const nlohmann::json& settings);

  TextFiles files_;
  bool is_byte_level_;
  Bpe bpe_;
  std::vector<std::string> bytes_;  // By id.
  std::string mark_;
  std::vector<Normalizer> normalizers_;
  std::vector<Split> splits_;
  std::set<Index> special_ids_;
  AddedTokens added_;
  AddedTokens added_once_normalized_;
  std::optional<TokenId> end_of_text_;
  TokenIds opening_;
  TokenIds closing_;
};

}  // namespace lockstep
