#pragma once

#include <nlohmann/json.hpp>

#include "io/checkpoint.h"
#include "src/job/flag_value.h"

// JSON that lies in users' files.
namespace lockstep {

using Json = nlohmann::ordered_json;

// Refuses nesting that could exhaust the stack.
Json parse_json(std::string_view text);

Json json_in(const io::Checkpoint& checkpoint, const std::string& name);
void put_json(io::Checkpoint& checkpoint, const std::string& name, const Json& json);

inline Index count_in(const Json& value, Index least, Index most = cli::kLargestCount) {
  return cli::parse_whole(value.dump(), least, most);
}

// Blames the checkpoint for whatever `parse` throws.
template <class Parse>
auto unless_damaged(const io::Checkpoint& checkpoint, const Parse& parse) {
  try {
    return parse();
  } catch (const Json::exception& error) {
    refuse("{} is damaged: {}", checkpoint.name, printable(error.what()));
  } catch (const Error& error) {
    refuse("{} is damaged: {}", checkpoint.name, error.what());
  }
}

}  // namespace lockstep
