// IDX, the format of MNIST: two zero bytes, a type, a number of axes, and big-endian extents.
#include "io/array.h"
#include "ops/base/error.h"

namespace lockstep::io {

ArrayLayout read_idx_header(Source& source) {
  using enum ElementType::Kind;
  const std::string magic = source.read_header(4);
  ArrayLayout layout;
  switch (magic[2]) {
    case 0x08: layout.type = {kUnsigned, 1}; break;
    case 0x09: layout.type = {kSigned, 1}; break;
    case 0x0b: layout.type = {kSigned, 2}; break;
    case 0x0c: layout.type = {kSigned, 4}; break;
    case 0x0d: layout.type = {kFloat, 4}; break;
    case 0x0e: layout.type = {kFloat, 8}; break;
    default:
      refuse("{} is neither an IDX nor a .npy file: IDX has no type {:#04x}.", source.name(),
             static_cast<unsigned char>(magic[2]));
  }
  layout.type.order = std::endian::big;
  layout.shape.resize(static_cast<unsigned char>(magic[3]));
  for (Index& extent : layout.shape) {
    for (const unsigned char byte : source.read_header(4)) extent = extent * 256 + byte;
  }
  return layout;
}

}  // namespace lockstep::io
