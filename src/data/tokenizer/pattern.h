#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ops/base/types.h"

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;

namespace lockstep {

// A regular expression over UTF-8, as tokenizer.json spells it. Copies share the compiled code, and
// each thread needs a copy of its own.
class Pattern {
 public:
  explicit Pattern(std::string_view expression, bool is_literal = false);

  // The first match that is not empty, from byte `from` on. The text must be valid UTF-8.
  std::optional<Range> find(std::string_view text, Index from);

 private:
  // Room for a match, which copies do not share.
  struct Match {
    Match();
    Match(const Match& /*other*/) : Match() {}
    Match& operator=(const Match&) = delete;
    ~Match();

    pcre2_real_match_data_8* data;
  };

  std::shared_ptr<pcre2_real_code_8> code_;
  Match match_;
};

}  // namespace lockstep
