// The one tag of EXIF that changes pixels: the orientation. Damaged EXIF counts as none.
#pragma once

#include <string_view>

#include "pictures/pixels.hpp"

namespace ftune {

// Empty if the file has none.
std::string_view exif_of_jpeg(std::string_view file);
std::string_view exif_of_webp(std::string_view file);

Pixels upright(Pixels pixels, std::string_view exif);

}  // namespace ftune
