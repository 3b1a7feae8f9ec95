#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <mutex>

#include "io/pictures/decoders.h"
#include "ops/base/error.h"
#include "ops/base/text.h"
#include "ops/half.h"

namespace lockstep::io {
namespace {

thread_local std::array<char, 256> tiff_complaint;

class TiffReader {
 public:
  TiffReader(std::string_view bytes, std::string name) : bytes_(bytes), name_(std::move(name)) {
    static std::once_flag once;
    std::call_once(once, [] {
      TIFFSetWarningHandler(nullptr);
      TIFFSetErrorHandler([](const char* /*module*/, const char* format, va_list arguments) {
        std::vsnprintf(tiff_complaint.data(), tiff_complaint.size(), format, arguments);
      });
    });
    tiff_complaint = {"it ends early"};
    tiff_.reset(TIFFClientOpen(
        "", "rm", this, read, read, seek, [](thandle_t) { return 0; },
        [](thandle_t self) -> toff_t { return static_cast<TiffReader*>(self)->bytes_.size(); },
        nullptr, nullptr));
    check(tiff_ != nullptr);
  }

  StoredPicture read_picture() {
    const Index height = field<std::uint32_t>(TIFFTAG_IMAGELENGTH);
    const Index width = field<std::uint32_t>(TIFFTAG_IMAGEWIDTH);
    const int bits = field(TIFFTAG_BITSPERSAMPLE);
    const Index channels = field(TIFFTAG_SAMPLESPERPIXEL);
    const int orientation = field(TIFFTAG_ORIENTATION);
    if (field(TIFFTAG_PHOTOMETRIC) > PHOTOMETRIC_RGB ||
        (bits != 8 && bits != 16 && bits != 32 && bits != 64))
      return {read_converted(height, width, orientation), orientation};
    if (channels > 4)
      refuse("{} has {} channels. Save such pictures as one array.", name_, channels);
    if (bits == 8 && field(TIFFTAG_SAMPLEFORMAT) != SAMPLEFORMAT_INT)
      return {read_samples<std::uint8_t>(height, width, channels, 1), orientation};
    return {read_samples<float>(height, width, channels, bits / 8), orientation};
  }

 private:
  static tmsize_t read(thandle_t self, void* to, tmsize_t count) {
    auto& reader = *static_cast<TiffReader*>(self);
    const size_t copied = reader.bytes_.copy(
        static_cast<char*>(to), count, std::min<size_t>(reader.position_, reader.bytes_.size()));
    reader.position_ += copied;
    return static_cast<tmsize_t>(copied);
  }
  static toff_t seek(thandle_t self, toff_t offset, int whence) {
    auto& reader = *static_cast<TiffReader*>(self);
    return reader.position_ = offset + (whence == SEEK_SET   ? 0
                                        : whence == SEEK_CUR ? reader.position_
                                                             : reader.bytes_.size());
  }

  void check(bool holds) const {
    if (!holds)
      refuse("{} is a damaged or unusual TIFF file: {}.", name_, printable(tiff_complaint.data()));
  }

  template <class T = std::uint16_t>
  T field(ttag_t tag) const {
    T value = tag == TIFFTAG_PHOTOMETRIC ? PHOTOMETRIC_MINISBLACK : 0;
    TIFFGetFieldDefaulted(tiff_.get(), tag, &value);
    return value;
  }

  // Palettes, inks, YCbCr and fewer bits. The library would keep only 8 bits of the others.
  Picture read_converted(Index height, Index width, int orientation) const {
    Picture picture = blank_picture<std::uint8_t>(height, width, 4, name_);
    std::vector<std::uint32_t> pixels(height * width);
    check(TIFFReadRGBAImageOriented(tiff_.get(), width, height, pixels.data(), orientation, 1) !=
          0);
    std::uint8_t* out = std::get<0>(picture.values).data();
    for (const std::uint32_t pixel : pixels) {
      for (const int shift : {0, 8, 16, 24}) *out++ = pixel >> shift;
    }
    return picture;
  }

  template <class Stored>
  static float load(const std::uint8_t* bytes) {
    Stored value;
    std::memcpy(&value, bytes, sizeof(value));
    return static_cast<float>(value);
  }

  static float value_at(const std::uint8_t* bytes, int size, int format) {
    if (format == SAMPLEFORMAT_IEEEFP)
      return size == 8   ? load<double>(bytes)
             : size == 4 ? load<float>(bytes)
                         : from_fp16(static_cast<std::uint16_t>(load<std::uint16_t>(bytes)));
    const bool has_sign = format == SAMPLEFORMAT_INT;
    if (size == 1) return load<std::int8_t>(bytes) / 255;
    return (size == 2   ? (has_sign ? load<std::int16_t>(bytes) : load<std::uint16_t>(bytes))
            : size == 4 ? (has_sign ? load<std::int32_t>(bytes) : load<std::uint32_t>(bytes))
                        : load<std::int64_t>(bytes)) /
           kLargestOf16Bits;
  }

  // A strip counts as a tile that is as wide as the picture.
  template <class T>
  Picture read_samples(Index height, Index width, Index channels, int size) const {
    Picture picture = blank_picture<T>(height, width, channels, name_);
    auto& values = std::get<std::vector<T>>(picture.values);
    TIFF* tiff = tiff_.get();
    const bool is_tiled = TIFFIsTiled(tiff) != 0;
    const Index tile_width = is_tiled ? field<std::uint32_t>(TIFFTAG_TILEWIDTH) : width;
    const Index tile_height =
        is_tiled ? field<std::uint32_t>(TIFFTAG_TILELENGTH)
                 : std::min<Index>(height, field<std::uint32_t>(TIFFTAG_ROWSPERSTRIP));
    check_pixel_count(tile_height, tile_width, name_);
    const Index together = field(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE ? 1 : channels;
    const int format = field(TIFFTAG_SAMPLEFORMAT);
    std::vector<std::uint8_t> tile(tile_height * tile_width * together * size);
    std::uint32_t number = 0;
    for (Index plane = 0; plane < channels; plane += together) {
      for_each_piece(height, tile_height, [&](Range rows) {
        for_each_piece(width, tile_width, [&](Range columns) {
          const Index needed = rows.size() * tile_width * together * size;
          check((is_tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip)(
                    tiff, number++, tile.data(), std::ssize(tile)) >= needed);
          for (Index y = 0; y < rows.size(); ++y) {
            for (Index i = 0; i < columns.size() * together; ++i) {
              const std::uint8_t* in = &tile[(y * tile_width * together + i) * size];
              T& out = values[((rows.begin + y) * width + columns.begin + i / together) * channels +
                              plane + i % together];
              out = std::is_same_v<T, float> ? static_cast<T>(value_at(in, size, format))
                                             : static_cast<T>(*in);
            }
          }
        });
      });
    }
    interpret(values, channels);
    return picture;
  }

  // Makes 0 black, and undoes a multiplication by alpha.
  template <class T>
  void interpret(std::vector<T>& values, Index channels) const {
    constexpr float kWhite = std::is_same_v<T, float> ? 1 : 255;
    std::uint16_t extras = 0;
    const std::uint16_t* kinds = nullptr;
    TIFFGetFieldDefaulted(tiff_.get(), TIFFTAG_EXTRASAMPLES, &extras, &kinds);
    const bool is_multiplied = extras == 1 && kinds[0] == EXTRASAMPLE_ASSOCALPHA;
    const bool is_inverted = field(TIFFTAG_PHOTOMETRIC) == PHOTOMETRIC_MINISWHITE;
    for (size_t first = 0; first < values.size(); first += channels) {
      const float alpha = values[first + channels - 1];
      for (T& value : std::span(values).subspan(first, channels - (channels % 2 == 0 ? 1 : 0))) {
        if (is_multiplied && alpha > 0)
          value = static_cast<T>(std::min(kWhite, value * kWhite / alpha));
        if (is_inverted) value = static_cast<T>(kWhite - value);
      }
    }
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
      refuse("{} holds a NaN or an infinity.", name_);
  }

  std::string_view bytes_;
  std::string name_;
  toff_t position_ = 0;
  std::unique_ptr<TIFF, void (*)(TIFF*)> tiff_{nullptr, TIFFClose};
};

}  // namespace

StoredPicture decode_tiff(std::string_view bytes, const std::string& name) {
  return TiffReader(bytes, name).read_picture();
}

}  // namespace lockstep::io
