#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "ops/base/types.h"

namespace lockstep::io {

struct Picture {
  static constexpr Index kMostPixels = Index{1} << 27;

  Index height = 0;
  Index width = 0;
  Index channels = 3;  // RGB, or RGBA if some pixel is not opaque.
  // (height, width, channels). A picture of more than 8 bits has floats, with 1 for 65,535.
  std::variant<std::vector<std::uint8_t>, std::vector<float>> values;

  bool is_deep() const { return values.index() == 1; }
};

// Whether a file that starts so is a picture, whatever its name.
bool starts_as_picture(std::string_view start);
// This is also true of formats that cannot be read, so that such files are refused and not left
// out.
bool is_named_as_picture(const std::string& name);

// Decodes a picture, or the first in the file, and turns it upright. Refuses a damaged or huge one
// by its name.
Picture decode_picture(std::string_view bytes, const std::string& name);

}  // namespace lockstep::io
