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

void TouchedRows::swap_rows() {
  for (size_t i = 0; i < tables_.size(); ++i) std::swap(tables_[i]->rows, ahead_[i]);
}

void TouchedRows::pack(const Find& find) {
  swap_rows();
  for (Parameter* table : tables_) table->rows.clear();
  find();
  message_.clear();
  for (Parameter* table : tables_) {
    sort_distinct(table->rows);
    pack_ids(table->rows, table->shape.front(), message_);
    table->rows.clear();
  }
  swap_rows();
}

void TouchedRows::receive_ahead(std::string_view message) {
  for (size_t i = 0; i < tables_.size() && !message.empty(); ++i)
    unpack_ids(message, tables_[i]->shape.front(), ahead_[i]);
}

void TouchedRows::unite(Index step, const Find& find) {
  if (tables_.empty()) return;
  if (step != step_ahead_) {
    pack(find);
    for (const std::string& theirs : group_.all_gather(message_)) receive_ahead(theirs);
  }
  bytes_sent_ += std::ssize(message_) * (group_.size() - 1);
  message_.clear();
  swap_rows();
  for (Parameter* table : tables_) sort_distinct(table->rows);
}

void TouchedRows::look_ahead(Index step, Index most_samples, const Find& find) {
  if (tables_.empty() || group_.size() == 1) return;
  pack(find);
  step_ahead_ = step;
  Index longest = 0;
  for (const Parameter* table : tables_) {
    const Index list = most_samples * table->rows_of_a_sample * Index{sizeof(Word)};
    longest += Index{sizeof(Word)} + std::min(list, ceil_div(table->shape.front(), 8));
  }
  message_.resize(longest);
}

}  // namespace lockstep
