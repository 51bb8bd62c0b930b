#include "pictures/pixels.hpp"

#include <algorithm>
#include <utility>

namespace ftune {
namespace {

// In place. `level` takes one of the first three channels, and the fourth.
template <typename Level>
Pixels without_fourth_channel(PictureSize size, std::vector<std::uint8_t> values, Level level) {
  std::uint8_t* const data = values.data();
  for (std::int64_t i = 0; i < size.area(); ++i) {
    const unsigned fourth = data[4 * i + 3];
    for (int channel = 0; channel < 3; ++channel)
      data[3 * i + channel] = static_cast<std::uint8_t>(level(data[4 * i + channel], fourth));
  }
  values.resize(3 * size.area());
  return {size, std::move(values)};
}

}  // namespace

Pixels on_white(PictureSize size, std::vector<std::uint8_t> rgba) {
  return without_fourth_channel(size, std::move(rgba), [](unsigned level, unsigned alpha) {
    return (level * alpha + 255 * (255 - alpha) + 127) / 255;
  });
}

Pixels from_inks(PictureSize size, std::vector<std::uint8_t> inks) {
  return without_fourth_channel(size, std::move(inks), [](unsigned ink, unsigned black) {
    return (ink * black + 127) / 255;
  });
}

Pixels crop(const Pixels& pixels, std::int32_t top, std::int32_t left, PictureSize size) {
  Pixels part = black_pixels(size);
  for (std::int64_t y = 0; y < size.height; ++y) {
    std::copy_n(pixels.rgb.begin() + 3 * ((top + y) * pixels.size.width + left), 3 * size.width,
                part.rgb.begin() + 3 * y * size.width);
  }
  return part;
}

}  // namespace ftune
