#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ops/base/types.h"

namespace lockstep::io {

struct Picture {
  static constexpr Index kMostPixels = Index{1} << 27;

  Index height = 0;
  Index width = 0;
  std::vector<std::uint8_t> rgb;  // (height, width, 3)
};

// Decodes a JPEG or a PNG, whichever the bytes are, and turns it upright by its EXIF data. Alpha is
// dropped. Refuses a damaged or huge picture by its name.
Picture decode_picture(std::string_view bytes, const std::string& name);

}  // namespace lockstep::io
