#pragma once

#include <cstdint>
#include <vector>

#include "support/picture.hpp"

namespace ftune {

struct Pixels {
  PictureSize size;
  std::vector<std::uint8_t> rgb;  // [height, width, 3]
};

// The values are Pillow's, as a processor's `resample` has them.
enum class Filter : std::uint8_t { lanczos = 1, bilinear = 2, bicubic = 3 };

// With antialiasing, and rounded as Pillow rounds.
Pixels resize(Pixels pixels, PictureSize size, Filter filter);

// The part must lie inside the picture.
Pixels crop(const Pixels& pixels, std::int32_t top, std::int32_t left, PictureSize size);

}  // namespace ftune
