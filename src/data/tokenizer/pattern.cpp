#include "src/data/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep {
namespace {

std::string pcre_message(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// PCRE2's \s takes U+180E too, and that of the tokenizers library does not.
std::string with_unicode_spaces(std::string_view expression) {
  std::string result;
  for (size_t i = 0; i < expression.size(); ++i) {
    const std::string_view item = expression.substr(i, expression[i] == '\\' ? 2 : 1);
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    i += item.size() - 1;
  }
  return result;
}

}  // namespace

Pattern::Match::Match() : data(pcre2_match_data_create(1, nullptr)) {}
Pattern::Match::~Match() { pcre2_match_data_free(data); }

Pattern::Pattern(std::string_view expression, bool is_literal) {
  const std::string text = is_literal ? std::string(expression) : with_unicode_spaces(expression);
  const std::uint32_t options =
      is_literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                            PCRE2_UTF | options, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_)
    refuse(R"(PCRE2 cannot read the expression "{}": {}.)", printable(expression),
           pcre_message(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

std::optional<Range> Pattern::find(std::string_view text, Index from) {
  const int result =
      pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                  PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match_.data, nullptr);
  if (result == PCRE2_ERROR_NOMATCH) return {};
  if (result < 0)
    refuse(R"(the tokenizer's expression fails on "{}": {}.)", printable(text.substr(from, 200)),
           pcre_message(result));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match_.data);
  return Range{static_cast<Index>(ends[0]), static_cast<Index>(ends[1])};
}

}  // namespace lockstep
