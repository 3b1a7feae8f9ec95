#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ops/base/types.h"

struct XXH3_state_s;

namespace lockstep {

// XXH3-128 of everything added, as the 32 hexadecimal digits that xxh128sum prints.
class Digest {
 public:
  Digest();
  Digest& add(ConstBytes bytes);
  Digest& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }
  std::string hex() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

// XXH3-64.
std::uint64_t hash_of(ConstBytes bytes, std::uint64_t seed = 0);
inline std::uint64_t hash_of(std::string_view text, std::uint64_t seed = 0) {
  return hash_of(std::as_bytes(std::span(text)), seed);
}

}  // namespace lockstep
