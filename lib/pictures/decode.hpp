// From a JPEG, PNG or WebP file's bytes to pixels.
#pragma once

#include <cstdint>
#include <string_view>

#include "pictures/pixels.hpp"

namespace ftune {

constexpr std::int64_t kMostPicturePixels = std::int64_t{8192} * 8192;
constexpr std::int64_t kLongestPictureSide = 65'500;  // JPEG's own.
constexpr std::int64_t kMostPictureBytes = std::int64_t{256} << 20U;

// Upright, and on white where it was transparent. The bytes tell the format. Throws InputError with
// what follows the picture's name in a sentence, as in "is damaged: ...". One that is too large is
// refused from its header.
Pixels decode_picture(std::string_view bytes);

// The size that decode_picture gives, or its error, in less time and memory.
PictureSize check_picture(std::string_view bytes);

}  // namespace ftune
