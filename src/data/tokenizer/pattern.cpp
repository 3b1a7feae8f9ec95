#include "src/data/tokenizer/pattern.h"

#include <oniguruma.h>

#include <array>

#include "io/encoding.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep {
namespace {

const OnigUChar* onig_text(std::string_view text) {
  return reinterpret_cast<const OnigUChar*>(text.data());
}

std::string onig_message(int code, OnigErrorInfo details = {}) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> text{};
  onig_error_code_to_str(text.data(), code, &details);
  return printable(reinterpret_cast<const char*>(text.data()));
}

}  // namespace

Pattern::Pattern(std::string_view expression, bool is_literal) {
  static OnigEncoding encoding = ONIG_ENCODING_UTF8;
  [[maybe_unused]] static const int kOnce = onig_initialize(&encoding, 1);
  regex_t* code = nullptr;
  OnigErrorInfo details{};
  const int status = onig_new(&code, onig_text(expression),
                              onig_text(expression) + expression.size(), ONIG_OPTION_NONE, encoding,
                              is_literal ? ONIG_SYNTAX_ASIS : ONIG_SYNTAX_DEFAULT, &details);
  if (status != ONIG_NORMAL)
    refuse(R"(Oniguruma cannot read the expression "{}": {}.)", printable(expression),
           onig_message(status, details));
  code_.reset(code, onig_free);
}

std::optional<Range> Pattern::find(std::string_view text, Index from) const {
  thread_local const std::shared_ptr<OnigRegion> kRegion(
      onig_region_new(), [](OnigRegion* region) { onig_region_free(region, 1); });
  const OnigUChar* end = onig_text(text) + text.size();
  for (std::string_view rest = text.substr(from); !rest.empty(); io::take_character(rest)) {
    const int start = onig_search(code_.get(), onig_text(text), end, onig_text(rest), end,
                                  kRegion.get(), ONIG_OPTION_NONE);
    if (start == ONIG_MISMATCH) break;
    if (start < 0)
      refuse(R"(the tokenizer's expression fails on "{}": {}.)", printable(rest),
             onig_message(start));
    if (kRegion->end[0] > from) return Range{start, kRegion->end[0]};
  }
  return {};
}

}  // namespace lockstep
