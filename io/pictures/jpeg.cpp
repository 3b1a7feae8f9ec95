#include <turbojpeg.h>

#include <memory>

#include "io/pictures/decoders.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

// Photoshop, whose files these mostly are, stores 255 for no ink.
void inks_to_rgb(std::vector<std::uint8_t>& values) {
  const size_t pixels = values.size() / 4;
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    const int light = values[4 * pixel + 3];
    for (size_t channel = 0; channel < 3; ++channel)
      values[3 * pixel + channel] = (values[4 * pixel + channel] * light + 127) / 255;
  }
  values.resize(3 * pixels);
}

// Cameras write many small flaws, which libjpeg gets past with a warning. Pillow reads such a file
// too, unless it ends early.
bool has_harmless_flaw(tjhandle decoder, std::string_view bytes) {
  return tjGetErrorCode(decoder) == TJERR_WARNING &&
         std::string_view(tjGetErrorStr2(decoder)).find("Premature end of JPEG") ==
             std::string_view::npos &&
         bytes.find("\xff\xd9", bytes.rfind("\xff\xda")) != std::string_view::npos;
}

}  // namespace

StoredPicture decode_jpeg(std::string_view bytes, const std::string& name) {
  const std::unique_ptr<void, int (*)(tjhandle)> decoder(tjInitDecompress(), tjDestroy);
  const auto check = [&](int status) {
    if (status != 0 && !has_harmless_flaw(decoder.get(), bytes))
      refuse("{} is a damaged JPEG file: {}.", name, printable(tjGetErrorStr2(decoder.get())));
  };
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int colours = 0;
  // An unusual subsampling counts as a failure here, although such a picture can be decoded.
  const int status = tjDecompressHeader3(decoder.get(), unsigned_data(bytes), bytes.size(), &width,
                                         &height, &subsampling, &colours);
  if (width <= 0 || height <= 0) {
    check(status);
    refuse("{} is a damaged JPEG file: it holds no picture.", name);
  }
  const bool has_inks = colours == TJCS_CMYK || colours == TJCS_YCCK;
  Picture picture = blank_picture<std::uint8_t>(height, width, has_inks ? 4 : 3, name);
  auto& values = std::get<0>(picture.values);
  check(tjDecompress2(decoder.get(), unsigned_data(bytes), bytes.size(), values.data(), width, 0,
                      height, has_inks ? TJPF_CMYK : TJPF_RGB, TJFLAG_LIMITSCANS));
  if (has_inks) inks_to_rgb(values);
  picture.channels = 3;
  return {std::move(picture), exif_orientation(bytes)};
}

}  // namespace lockstep::io
