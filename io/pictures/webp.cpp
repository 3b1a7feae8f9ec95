#include <webp/demux.h>

#include <algorithm>
#include <memory>

#include "io/pictures/decoders.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {

// The decoder for animations reads still pictures too.
StoredPicture decode_webp(std::string_view bytes, const std::string& name) {
  const auto check = [&](bool holds) {
    if (!holds) refuse("{} is a damaged WebP file.", name);
  };
  int width = 0;
  int height = 0;
  check(WebPGetInfo(unsigned_data(bytes), bytes.size(), &width, &height) != 0);
  StoredPicture stored{blank_picture<std::uint8_t>(height, width, 4, name)};
  const WebPData data{unsigned_data(bytes), bytes.size()};
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo info{};
  std::uint8_t* rgba = nullptr;
  int time = 0;
  check(decoder && WebPAnimDecoderGetInfo(decoder.get(), &info) != 0 &&
        Index{info.canvas_width} == width && Index{info.canvas_height} == height &&
        WebPAnimDecoderGetNext(decoder.get(), &rgba, &time) != 0);
  auto& values = std::get<0>(stored.picture.values);
  std::copy_n(rgba, values.size(), values.begin());
  WebPChunkIterator exif{};
  if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder.get()), "EXIF", 1, &exif) != 0)
    stored.orientation =
        exif_orientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
  WebPDemuxReleaseChunkIterator(&exif);
  return stored;
}

}  // namespace lockstep::io
