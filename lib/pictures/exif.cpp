#include "pictures/exif.hpp"

#include <cstddef>
#include <cstring>
#include <utility>

namespace ftune {
namespace {

constexpr std::string_view kExifHeader("Exif\0\0", 6);
constexpr int kFirstTransposed = 5;

// 0 if it lies outside `bytes`.
std::size_t number_at(std::string_view bytes, std::size_t at, std::size_t size,
                      bool is_big_endian) {
  if (at + size > bytes.size()) return 0;
  std::size_t number = 0;
  for (std::size_t i = 0; i < size; ++i)
    number =
        number << 8U | static_cast<std::uint8_t>(bytes[at + (is_big_endian ? i : size - 1 - i)]);
  return number;
}

}  // namespace

int exif_orientation(std::string_view exif) {
  constexpr std::size_t orientation_tag = 0x112;
  constexpr std::size_t entry_size = 12;
  if (exif.starts_with(kExifHeader)) exif.remove_prefix(kExifHeader.size());
  const bool is_big_endian = exif.starts_with("MM");
  if (!is_big_endian && !exif.starts_with("II")) return 1;
  const auto number = [&](std::size_t at, std::size_t size) {
    return number_at(exif, at, size, is_big_endian);
  };
  const std::size_t table = number(4, 4);
  for (std::size_t i = 0; i < number(table, 2); ++i) {
    const std::size_t entry = table + 2 + i * entry_size;
    if (number(entry, 2) != orientation_tag) continue;
    const bool is_long = number(entry + 2, 2) == 4;
    const std::size_t orientation = number(entry + 8, is_long ? 4 : 2);
    if (orientation >= 1 && orientation <= 8) return static_cast<int>(orientation);
  }
  return 1;
}

std::string_view exif_of_webp(std::string_view file) {
  for (std::size_t at = 12; at + 8 <= file.size();) {
    const std::size_t size = number_at(file, at + 4, 4, false);
    if (file.substr(at, 4) == "EXIF") return file.substr(at + 8, size);
    at += 8 + size + size % 2;
  }
  return {};
}

PictureSize upright(PictureSize stored, int orientation) {
  return orientation >= kFirstTransposed ? PictureSize{stored.width, stored.height} : stored;
}

Pixels upright(Pixels stored, int orientation) {
  if (orientation == 1) return stored;
  // What is done to the stored picture: the flips come first.
  const bool flips_columns = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool flips_rows =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const auto [height, width] = stored.size;
  Pixels turned = black_pixels(upright(stored.size, orientation));
  for (std::int64_t y = 0; y < height; ++y) {
    for (std::int64_t x = 0; x < width; ++x) {
      std::int64_t row = flips_rows ? height - 1 - y : y;
      std::int64_t column = flips_columns ? width - 1 - x : x;
      if (orientation >= kFirstTransposed) std::swap(row, column);
      std::memcpy(&turned.rgb[3 * (row * turned.size.width + column)],
                  &stored.rgb[3 * (y * width + x)], 3);
    }
  }
  return turned;
}

}  // namespace ftune
