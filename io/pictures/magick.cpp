// The rarer formats. GraphicsMagick brings some thirty other libraries, so it is loaded only for
// them, and is always told the format, so that it never runs a helper program.
#include <magick/api.h>

#include <algorithm>
#include <memory>

#include "io/pictures/decoders.h"
#include "ops/base/error.h"
#include "ops/base/shared_library.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

struct Magick {
  Magick() {
    ExceptionInfo ignored;
    GetExceptionInfo(&ignored);
    InitializeMagickEx(nullptr, MAGICK_OPT_NO_SIGNAL_HANDER, &ignored);
    DestroyExceptionInfo(&ignored);
    SetMagickResourceLimit(PixelsResource, Picture::kMostPixels);
    SetMagickResourceLimit(DiskResource, 0);
  }

  SharedLibrary library{LOCKSTEP_MAGICK_NAME, LOCKSTEP_MAGICK_FOLDER};
  LOCKSTEP_IMPORT(library, BlobToImage);
  LOCKSTEP_IMPORT(library, CloneImageInfo);
  LOCKSTEP_IMPORT(library, DestroyExceptionInfo);
  LOCKSTEP_IMPORT(library, DestroyImageInfo);
  LOCKSTEP_IMPORT(library, DestroyImageList);
  LOCKSTEP_IMPORT(library, DispatchImage);
  LOCKSTEP_IMPORT(library, GetExceptionInfo);
  LOCKSTEP_IMPORT(library, GetMagickInfo);
  LOCKSTEP_IMPORT(library, InitializeMagickEx);
  LOCKSTEP_IMPORT(library, SetMagickResourceLimit);
};

const Magick& load_magick(std::string_view format, const std::string& name) {
  try {
    static const Magick magick;
    return magick;
  } catch (const Error& error) {
    refuse("{} is a {} file, which needs GraphicsMagick, and Lockstep {}", name, format,
           error.what());
  }
}

}  // namespace

StoredPicture decode_with_magick(std::string_view format, std::string_view bytes,
                                 const std::string& name) {
  const Magick& magick = load_magick(format, name);
  magick.SetMagickResourceLimit(ThreadsResource, 1);  // OpenMP has this setting for each thread.
  ExceptionInfo error;
  magick.GetExceptionInfo(&error);
  const std::shared_ptr<ExceptionInfo> owner(&error, magick.DestroyExceptionInfo);
  const MagickInfo* coder = magick.GetMagickInfo(std::string(format).c_str(), &error);
  if (coder == nullptr || coder->decoder == nullptr)
    refuse(
        "{} is a {} file, which this system's GraphicsMagick cannot read. Convert it to PNG or "
        "TIFF.",
        name, format);
  const std::shared_ptr<ImageInfo> request(magick.CloneImageInfo(nullptr), magick.DestroyImageInfo);
  *fmt::format_to(request->magick, "{}", format) = 0;
  *fmt::format_to(request->filename, "{}:", format) = 0;
  request->subrange = 1;
  const std::shared_ptr<Image> image(
      magick.BlobToImage(request.get(), bytes.data(), bytes.size(), &error),
      magick.DestroyImageList);
  const auto check = [&](bool holds) {
    if (holds && error.severity < ErrorException) return;
    refuse("{} is a damaged or huge {} file: {}.", name, format,
           printable(error.reason != nullptr ? error.reason : "it cannot be read"));
  };
  check(image != nullptr);
  const auto height = static_cast<Index>(image->rows);
  const auto width = static_cast<Index>(image->columns);
  const Index channels = image->matte != 0 ? 4 : 3;
  const auto dispatch = [&](StorageType type, void* to) {
    check(magick.DispatchImage(image.get(), 0, 0, width, height, channels == 4 ? "RGBA" : "RGB",
                               type, to, &error) != 0);
  };
  StoredPicture stored{image->depth > 8
                           ? blank_picture<float>(height, width, channels, name)
                           : blank_picture<std::uint8_t>(height, width, channels, name),
                       image->orientation};
  if (auto* floats = std::get_if<1>(&stored.picture.values)) {
    std::vector<std::uint16_t> values(floats->size());
    dispatch(ShortPixel, values.data());
    std::ranges::transform(values, floats->begin(),
                           [](float value) { return value / kLargestOf16Bits; });
  } else {
    dispatch(CharPixel, std::get<0>(stored.picture.values).data());
  }
  return stored;
}

}  // namespace lockstep::io
