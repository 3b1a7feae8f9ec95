#include "src/data/tokenizer/added_tokens.h"

#include "io/encoding.h"

namespace lockstep {
namespace {

bool takes_space(std::string_view& text) {
  return !text.empty() && io::kind_of(io::take_character(text)) == io::CharacterKind::kSpace;
}

Range with_spaces(std::string_view text, Range bytes, const AddedTokens::Token& token) {
  while (token.strips_left && bytes.begin > 0) {
    const Index start = io::start_of_character(text, bytes.begin - 1);
    if (std::string_view before = text.substr(start); !takes_space(before)) break;
    bytes.begin = start;
  }
  for (std::string_view rest = text.substr(bytes.end); token.strips_right && takes_space(rest);)
    bytes.end = std::ssize(text) - std::ssize(rest);
  return bytes;
}

}  // namespace

void AddedTokens::add(std::string_view text, Token token) {
  if (text.empty()) return;
  first_bytes_.set(static_cast<unsigned char>(text.front()));
  size_t node = 0;
  for (const char byte : text) {
    node = children_.try_emplace(edge(node, byte), nodes_.size()).first->second;
    if (node == nodes_.size()) nodes_.emplace_back();
  }
  nodes_[node] = token;
}

std::optional<AddedTokens::Found> AddedTokens::find(std::string_view text) const {
  for (Index start = 0; start < std::ssize(text) && !children_.empty(); ++start) {
    if (!first_bytes_[static_cast<unsigned char>(text[start])]) continue;
    std::optional<std::pair<Index, Token>> longest;
    size_t node = 0;
    for (Index at = start; at < std::ssize(text); ++at) {
      const auto child = children_.find(edge(node, text[at]));
      if (child == children_.end()) break;
      node = child->second;
      if (const std::optional<Token>& token = nodes_[node]) longest = {at + 1, *token};
    }
    if (longest)
      return Found{with_spaces(text, {start, longest->first}, longest->second), longest->second.id};
  }
  return {};
}

}  // namespace lockstep
