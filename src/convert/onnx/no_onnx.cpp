#include "src/convert/onnx/export.h"

namespace lockstep {

void export_onnx(const io::Checkpoint& /*checkpoint*/, const io::Path& /*out*/) {
  refuse(
      "this build of Lockstep has no ONNX library. Install libonnx-dev and libprotobuf-dev, or "
      "libonnx from conda-forge, and build it again.");
}

}  // namespace lockstep
