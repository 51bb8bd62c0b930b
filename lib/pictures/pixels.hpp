#pragma once

#include <cstdint>
#include <vector>

#include "support/picture.hpp"

namespace ftune {

struct Pixels {
  PictureSize size;
  std::vector<std::uint8_t> rgb;  // [height, width, 3]
};

inline Pixels black_pixels(PictureSize size) {
  return {size, std::vector<std::uint8_t>(3 * size.area())};
}

// From [height, width, 4]. The inks are CMYK as files store it, where 255 is none.
Pixels on_white(PictureSize size, std::vector<std::uint8_t> rgba);
Pixels from_inks(PictureSize size, std::vector<std::uint8_t> inks);

// The part must lie inside the picture.
Pixels crop(const Pixels& pixels, std::int32_t top, std::int32_t left, PictureSize size);

}  // namespace ftune
