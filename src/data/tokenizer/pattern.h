#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "ops/base/types.h"

struct re_pattern_buffer;

namespace lockstep {

// A regular expression over UTF-8, run by Oniguruma as in the tokenizers library. Threads may share
// it.
class Pattern {
 public:
  explicit Pattern(std::string_view expression, bool is_literal = false);

  // The first match from byte `from` on that ends after it. The text must be valid UTF-8.
  std::optional<Range> find(std::string_view text, Index from) const;

 private:
  std::shared_ptr<re_pattern_buffer> code_;
};

}  // namespace lockstep
