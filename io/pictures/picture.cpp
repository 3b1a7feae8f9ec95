#include <libexif/exif-data.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>

#include "io/encoding.h"
#include "io/pictures/decoders.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

using namespace std::string_view_literals;

struct PictureFormat {
  std::string_view name;
  std::string_view endings;
  std::string_view magic;  // With ? for any byte. If it is empty, only the ending tells.
  StoredPicture (*decode)(std::string_view,
                          const std::string&) = nullptr;  // Default: GraphicsMagick.
};

constexpr auto kPictureFormats = std::to_array<PictureFormat>({
    {"JPEG", ".jpg .jpeg .jpe .jfif .mpo", "\xff\xd8\xff", decode_jpeg},
    {"PNG", ".png .apng", "\x89PNG", decode_png},
    {"TIFF", ".tif .tiff", "II*\0"sv, decode_tiff},
    {"TIFF", "", "MM\0*"sv, decode_tiff},
    {"TIFF", "", "II+\0"sv, decode_tiff},
    {"TIFF", "", "MM\0+"sv, decode_tiff},
    {"WebP", ".webp", "RIFF????WEBP", decode_webp},
    {"BMP", ".bmp", "BM??????????\0\0?\0\0\0"sv},
    {"GIF", ".gif", "GIF87a"},
    {"GIF", "", "GIF89a"},
    {"AVIF", ".avif", "????ftypavi"},
    {"HEIC", ".heic .heif", "????ftyphei"},
    {"HEIC", "", "????ftypmif1"},
    {"JP2", ".jp2", "\0\0\0\x0cjP  "sv},
    {"JXL", ".jxl", "\0\0\0\x0cJXL "sv},
    {"JXL", "", "\xff\x0a"},
    {"PNM", ".pnm .ppm .pgm .pbm", ""},
    {"DIB", ".dib", ""},
    {"ICO", ".ico", ""},
    {"PCX", ".pcx", ""},
    {"SGI", ".sgi", ""},
    {"TGA", ".tga", ""},
});

constexpr std::string_view kUnreadEndings =
    ".psd .svg .eps .dcm .exr .hdr .fits .qoi .dds .j2k .cr2 .cr3 .nef .arw .dng .czi .nd2";

bool has_one_of_endings(const std::string& name, std::string_view endings) {
  const std::string ending = folded(std::filesystem::path(name).extension().string());
  return !ending.empty() && std::ranges::count(split(endings, ' '), ending) > 0;
}

bool starts_as(std::string_view start, const PictureFormat& format) {
  return !format.magic.empty() && start.size() >= format.magic.size() &&
         std::ranges::equal(
             format.magic, start.substr(0, format.magic.size()),
             [](char wanted, char found) { return wanted == '?' || wanted == found; });
}

// Gives RGB or RGBA, upright.
template <class T>
Picture finished(const Picture& stored, std::vector<T>& values, int orientation) {
  constexpr T kOpaque = std::is_same_v<T, float> ? 1 : 255;
  const Index from = stored.channels;
  bool has_alpha = false;
  for (Index i = from - 1; from % 2 == 0 && i < std::ssize(values) && !has_alpha; i += from)
    has_alpha = values[i] != kOpaque;
  const Index channels = has_alpha ? 4 : 3;
  if (orientation < 2 || orientation > 8) orientation = 1;
  if (orientation == 1 && channels == from)
    return {stored.height, stored.width, from, std::move(values)};
  const bool transposes = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const Index width = transposes ? stored.height : stored.width;
  std::vector<T> turned(stored.height * stored.width * channels);
  for (Index y = 0; y < stored.height; ++y) {
    const Index down = from_bottom ? stored.height - 1 - y : y;
    for (Index x = 0; x < stored.width; ++x) {
      const Index across = from_right ? stored.width - 1 - x : x;
      const T* in = &values[from * (y * stored.width + x)];
      T* out = &turned[channels * (transposes ? across * width + down : down * width + across)];
      for (Index channel = 0; channel < 3; ++channel) out[channel] = in[from < 3 ? 0 : channel];
      if (has_alpha) out[3] = in[from - 1];
    }
  }
  return {transposes ? stored.width : stored.height, width, channels, std::move(turned)};
}

}  // namespace

void check_pixel_count(Index height, Index width, const std::string& name) {
  if (height <= 0 || width <= 0) refuse("{} is damaged: it holds no picture.", name);
  if (height > Picture::kMostPixels / width)
    refuse("{} has {} by {} pixels, which is more than the limit of {}.", name, with_commas(width),
           with_commas(height), with_commas(Picture::kMostPixels));
}

int exif_orientation(std::string_view bytes) {
  if (bytes.starts_with("II") || bytes.starts_with("MM"))
    return exif_orientation(std::string("Exif\0\0"sv).append(bytes));
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(unsigned_data(bytes), bytes.size()), exif_data_unref);
  const ExifEntry* entry =
      data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
}

bool starts_as_picture(std::string_view start) {
  return std::ranges::any_of(kPictureFormats,
                             [&](const PictureFormat& format) { return starts_as(start, format); });
}

bool is_named_as_picture(const std::string& name) {
  static const std::string endings = [] {
    std::string all(kUnreadEndings);
    for (const PictureFormat& format : kPictureFormats) all.append(" ").append(format.endings);
    return all;
  }();
  return has_one_of_endings(name, endings);
}

Picture decode_picture(std::string_view bytes, const std::string& name) {
  if (bytes.empty()) refuse("{} is empty.", name);
  const auto* format = std::ranges::find_if(kPictureFormats, [&](const PictureFormat& one) {
    return one.magic.empty() ? has_one_of_endings(name, one.endings) : starts_as(bytes, one);
  });
  if (format == kPictureFormats.end())
    refuse(
        "{} is no picture, whatever its name says, or one in a format that Lockstep cannot read. "
        "Convert it to PNG or TIFF.",
        name);
  StoredPicture stored = format->decode != nullptr ? format->decode(bytes, name)
                                                   : decode_with_magick(format->name, bytes, name);
  return std::visit(
      [&](auto& values) { return finished(stored.picture, values, stored.orientation); },
      stored.picture.values);
}

}  // namespace lockstep::io
