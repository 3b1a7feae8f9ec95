#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ops/base/types.h"

struct XXH3_state_s;

namespace lockstep::io {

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

}  // namespace lockstep::io
