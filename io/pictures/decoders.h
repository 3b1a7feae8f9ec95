#pragma once

#include "io/pictures/picture.h"

// A decoder for each library, and what they share. Each may give from one to four channels: grey,
// grey with alpha, RGB or RGBA.
namespace lockstep::io {

struct StoredPicture {
  Picture picture;
  int orientation = 1;  // From 1 to 8, as EXIF numbers the ways in which a picture can lie.
};

StoredPicture decode_jpeg(std::string_view bytes, const std::string& name);
StoredPicture decode_png(std::string_view bytes, const std::string& name);
StoredPicture decode_tiff(std::string_view bytes, const std::string& name);
StoredPicture decode_webp(std::string_view bytes, const std::string& name);
// `format` is GraphicsMagick's name for it. That library is loaded at the first call.
StoredPicture decode_with_magick(std::string_view format, std::string_view bytes,
                                 const std::string& name);

constexpr float kLargestOf16Bits = 65535;

void check_pixel_count(Index height, Index width, const std::string& name);

template <class T>
Picture blank_picture(Index height, Index width, Index channels, const std::string& name) {
  check_pixel_count(height, width, name);
  return {height, width, channels, std::vector<T>(height * width * channels)};
}

// Takes a JPEG file, or EXIF data with or without its header.
int exif_orientation(std::string_view bytes);

inline const unsigned char* unsigned_data(std::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

}  // namespace lockstep::io
