#include "io/picture.h"

#include <libexif/exif-data.h>
#include <png.h>
#include <turbojpeg.h>

#include <algorithm>
#include <array>
#include <memory>

#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

const unsigned char* unsigned_data(std::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

Picture blank_picture(Index height, Index width, Index channels, const std::string& name) {
  if (height * width > Picture::kMostPixels)
    refuse("{} has {} by {} pixels, which is more than the limit of {}.", name, with_commas(width),
           with_commas(height), with_commas(Picture::kMostPixels));
  return {height, width, std::vector<std::uint8_t>(height * width * channels)};
}

// From 1 to 8, as EXIF numbers the ways in which a picture can lie. Takes a JPEG or bare EXIF data.
int exif_orientation(std::string_view bytes) {
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(unsigned_data(bytes), bytes.size()), exif_data_unref);
  const ExifEntry* entry =
      data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
}

Picture upright(Picture stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const bool transposes = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Picture turned{stored.height, stored.width, std::vector<std::uint8_t>(stored.rgb.size())};
  if (transposes) std::swap(turned.height, turned.width);
  for (Index y = 0; y < stored.height; ++y) {
    const Index down = from_bottom ? stored.height - 1 - y : y;
    for (Index x = 0; x < stored.width; ++x) {
      const Index across = from_right ? stored.width - 1 - x : x;
      const Index to = transposes ? across * turned.width + down : down * turned.width + across;
      std::copy_n(&stored.rgb[3 * (y * stored.width + x)], 3, &turned.rgb[3 * to]);
    }
  }
  return turned;
}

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

// Cameras write files with these flaws, and no pixel suffers. Only the first flaw is reported, so
// the file must also reach its end marker.
bool has_harmless_flaw(tjhandle decoder, std::string_view bytes) {
  constexpr std::array kHarmless{"extraneous bytes", "JFIF revision", "Adobe color transform",
                                 "Invalid SOS parameters"};
  const std::string_view flaw = tjGetErrorStr2(decoder);
  return tjGetErrorCode(decoder) == TJERR_WARNING &&
         std::ranges::any_of(
             kHarmless,
             [&](const char* text) { return flaw.find(text) != std::string_view::npos; }) &&
         bytes.find("\xff\xd9", bytes.rfind("\xff\xda")) != std::string_view::npos;
}

Picture decode_jpeg(std::string_view bytes, const std::string& name) {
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
  Picture picture = blank_picture(height, width, has_inks ? 4 : 3, name);
  check(tjDecompress2(decoder.get(), unsigned_data(bytes), bytes.size(), picture.rgb.data(), width,
                      0, height, has_inks ? TJPF_CMYK : TJPF_RGB, TJFLAG_LIMITSCANS));
  if (has_inks) inks_to_rgb(picture.rgb);
  return upright(std::move(picture), exif_orientation(bytes));
}

// Owns libpng's state. Its errors arrive as exceptions.
class PngReader {
 public:
  PngReader(std::string_view bytes, std::string name) : rest_(bytes), name_(std::move(name)) {
    png_set_read_fn(png_, this, read);
    // The caller has a limit of its own, with a clearer message.
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    // Text and colour profiles are of no use here, and could unpack to any size.
    for (const char* chunk : {"zTXt", "iTXt", "iCCP"})
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, unsigned_data(chunk), 1);
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Picture read_pixels() {
    png_read_info(png_, info_);
    Picture picture = blank_picture(png_get_image_height(png_, info_),
                                    png_get_image_width(png_, info_), 3, name_);
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_strip_alpha(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    for (int pass = 0; pass < passes; ++pass) {
      for (Index row = 0; row < picture.height; ++row)
        png_read_row(png_, &picture.rgb[3 * row * picture.width], nullptr);
    }
    return picture;
  }

  // EXIF data may also follow the pixels.
  int read_orientation() {
    png_read_end(png_, info_);
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(png_, info_, &size, &exif) == 0) return 1;
    return exif_orientation(std::string("Exif\0\0", 6).append(exif, exif + size));
  }

 private:
  static void read(png_structp png, png_bytep to, size_t count) {
    std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest_;
    if (count > rest.size()) png_error(png, "it ends early");
    std::copy_n(rest.begin(), count, to);
    rest.remove_prefix(count);
  }
  static void fail(png_structp png, png_const_charp cause) {
    refuse("{} is a damaged PNG file: {}.", static_cast<PngReader*>(png_get_error_ptr(png))->name_,
           printable(cause));
  }
  static void ignore(png_structp /*png*/, png_const_charp /*warning*/) {}

  std::string_view rest_;
  std::string name_;
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, ignore);
  png_infop info_ = png_create_info_struct(png_);
};

Picture decode_png(std::string_view bytes, const std::string& name) {
  PngReader reader(bytes, name);
  Picture picture = reader.read_pixels();
  return upright(std::move(picture), reader.read_orientation());
}

}  // namespace

Picture decode_picture(std::string_view bytes, const std::string& name) {
  if (bytes.starts_with("\xff\xd8\xff")) return decode_jpeg(bytes, name);
  if (bytes.starts_with("\x89PNG")) return decode_png(bytes, name);
  refuse("{} is {}.", name,
         bytes.empty() ? "empty" : "neither a JPEG nor a PNG file, whatever its name says");
}

}  // namespace lockstep::io
