#include <png.h>

#include <algorithm>

#include "io/pictures/decoders.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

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
    const Index height = png_get_image_height(png_, info_);
    const Index width = png_get_image_width(png_, info_);
    check_pixel_count(height, width, name_);
    png_set_expand(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const size_t row_bytes = png_get_rowbytes(png_, info_);
    std::vector<std::uint8_t> bytes(height * row_bytes);
    for (int pass = 0; pass < passes; ++pass) {
      for (Index row = 0; row < height; ++row) png_read_row(png_, &bytes[row * row_bytes], nullptr);
    }
    const Index channels = png_get_channels(png_, info_);
    if (png_get_bit_depth(png_, info_) < 16) return {height, width, channels, std::move(bytes)};
    std::vector<float> values(bytes.size() / 2);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(256 * bytes[2 * i] + bytes[2 * i + 1]) / kLargestOf16Bits;
    return {height, width, channels, std::move(values)};
  }

  // EXIF data may also follow the pixels.
  int read_orientation() {
    try {
      png_read_end(png_, info_);
    } catch (const Error&) {  // All pixels are there, and their checksums hold.
    }
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    return png_get_eXIf_1(png_, info_, &size, &exif) == 0
               ? 1
               : exif_orientation(std::string(exif, exif + size));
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

}  // namespace

StoredPicture decode_png(std::string_view bytes, const std::string& name) {
  PngReader reader(bytes, name);
  return {reader.read_pixels(), reader.read_orientation()};
}

}  // namespace lockstep::io
