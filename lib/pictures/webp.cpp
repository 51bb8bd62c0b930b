#include <utility>
#include <vector>

#include <webp/decode.h>

#include "pictures/exif.hpp"
#include "pictures/formats.hpp"
#include "support/error.hpp"

namespace ftune {

StoredPicture read_webp(std::string_view file, Reading reading) {
  WebPDecoderConfig config{};
  if (WebPInitDecoderConfig(&config) == 0 ||
      WebPGetFeatures(bytes_in(file), file.size(), &config.input) != VP8_STATUS_OK)
    refuse_damage("its header can't be read");
  if (config.input.has_animation != 0)
    throw InputError("is animated, and ftune doesn't train on video");
  const PictureSize size = checked_size(config.input.height, config.input.width);
  const bool is_check = reading == Reading::check;
  PictureSize kept = size;
  if (is_check) {  // To crop to the last rows, it reads them all. A crop starts at an even row.
    kept = {.height = 2 - size.height % 2, .width = 1};
    config.options.use_cropping = config.options.bypass_filtering = 1;
    config.options.crop_top = size.height - kept.height;
    config.options.crop_height = kept.height;
    config.options.crop_width = kept.width;
  }
  const bool has_alpha = config.input.has_alpha != 0;
  const int channels = has_alpha ? 4 : 3;
  std::vector<std::uint8_t> values(channels * kept.area());
  config.output.colorspace = has_alpha ? MODE_RGBA : MODE_RGB;
  config.output.is_external_memory = 1;
  config.output.u.RGBA = {
      .rgba = values.data(), .stride = channels * kept.width, .size = values.size()};
  if (WebPDecode(bytes_in(file), file.size(), &config) != VP8_STATUS_OK)
    refuse_damage("its pixels can't be read");
  const int orientation = exif_orientation(exif_of_webp(file));
  if (is_check) return {{.size = size}, orientation};
  return {has_alpha ? on_white(size, std::move(values)) : Pixels{size, std::move(values)},
          orientation};
}

}  // namespace ftune
