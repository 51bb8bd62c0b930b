// The one tag of EXIF that changes pixels: the orientation.
#pragma once

#include <string_view>

#include "pictures/pixels.hpp"

namespace ftune {

// 1 to 8. It is 1, which is upright, if `exif` is empty or damaged.
int exif_orientation(std::string_view exif);

// Empty if the file has none. The other formats' decoders find theirs.
std::string_view exif_of_webp(std::string_view file);

PictureSize upright(PictureSize stored, int orientation);
Pixels upright(Pixels stored, int orientation);

}  // namespace ftune
