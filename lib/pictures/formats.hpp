// Each format's reader, over the library that Pillow uses for it. They throw as decode_picture
// does.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "pictures/pixels.hpp"

namespace ftune {

// A check finds the same damage as decoding does, but keeps only the size.
enum class Reading : std::uint8_t { check, decode };

struct StoredPicture {
  Pixels pixels;        // Not yet upright.
  int orientation = 1;  // EXIF's.
};

StoredPicture read_jpeg(std::string_view file, Reading reading);
StoredPicture read_png(std::string_view file, Reading reading);
StoredPicture read_webp(std::string_view file, Reading reading);

std::string write_jpeg(const Pixels& pixels);

// A header's size, unless it is past the limits.
PictureSize checked_size(std::int64_t height, std::int64_t width);

[[noreturn]] void refuse_damage(std::string_view how);

inline const std::uint8_t* bytes_in(std::string_view file) {
  return reinterpret_cast<const std::uint8_t*>(file.data());
}

}  // namespace ftune
