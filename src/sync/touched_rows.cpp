#include "src/sync/touched_rows.h"

#include <algorithm>
#include <cstring>

namespace lockstep {
namespace {

using Word = std::uint32_t;

bool takes_bitmap(Index count, Index limit) {
  return ceil_div(limit, 8) < count * Index{sizeof(Word)};
}

void put(Index number, std::string& message) {
  const auto word = static_cast<Word>(number);
  message.append(reinterpret_cast<const char*>(&word), sizeof(word));
}

Index take(std::string_view& message) {
  Word word = 0;
  std::memcpy(&word, message.data(), sizeof(word));
  message.remove_prefix(sizeof(word));
  return word;
}

void sort_distinct(std::vector<Index>& ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

}  // namespace

void pack_ids(const std::vector<Index>& ids, Index limit, std::string& message) {
  put(std::ssize(ids), message);
  if (!takes_bitmap(std::ssize(ids), limit)) {
    for (const Index id : ids) put(id, message);
    return;
  }
  const size_t start = message.size();
  message.resize(start + ceil_div(limit, 8));
  for (const Index id : ids)
    message[start + id / 8] = static_cast<char>(message[start + id / 8] | 1 << id % 8);
}

void unpack_ids(std::string_view& message, Index limit, std::vector<Index>& ids) {
  const Index count = take(message);
  if (!takes_bitmap(count, limit)) {
    for (Index i = 0; i < count; ++i) ids.push_back(take(message));
    return;
  }
  for (Index id = 0; id < limit; ++id) {
    if (((message[id / 8] >> id % 8) & 1) != 0) ids.push_back(id);
  }
  message.remove_prefix(ceil_div(limit, 8));
}

Index unite_rows(const ProcessGroup& group, const std::vector<Parameter*>& tables) {
  std::string mine;
  for (Parameter* table : tables) {
    sort_distinct(table->rows);
    pack_ids(table->rows, table->shape.front(), mine);
    table->rows.clear();
  }
  size_t longest = 0;
  for (const std::string& theirs : group.gather(mine)) {
    longest = std::max(longest, theirs.size());
    std::string_view message = theirs;
    for (Parameter* table : tables) unpack_ids(message, table->shape.front(), table->rows);
  }
  for (Parameter* table : tables) sort_distinct(table->rows);
  return static_cast<Index>(longest) * (group.size() - 1);
}

}  // namespace lockstep
