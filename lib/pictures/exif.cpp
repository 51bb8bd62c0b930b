#include "pictures/exif.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

namespace ftune {
namespace {

constexpr std::string_view kExifHeader("Exif\0\0", 6);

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

std::size_t orientation_in(std::string_view exif) {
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
    const bool is_long = number(entry + 2, 2) == 4;
    if (number(entry, 2) == orientation_tag) return number(entry + 8, is_long ? 4 : 2);
  }
  return 1;
}

}  // namespace

std::string_view exif_of_jpeg(std::string_view file) {
  constexpr std::size_t app1 = 0xe1;
  constexpr std::size_t start_of_scan = 0xda;
  for (std::size_t at = file.find('\xff', 2); at < file.size() && file.size() - at >= 4;) {
    const std::size_t marker = number_at(file, at + 1, 1, true);
    if (marker == start_of_scan) break;
    const std::string_view rest = file.substr(at + 4);
    const std::size_t size = std::max<std::size_t>(number_at(file, at + 2, 2, true), 2);
    if (marker == app1 && rest.starts_with(kExifHeader)) return rest.substr(0, size - 2);
    const bool is_filler = marker == 0xff || marker == 0;
    at = file.find('\xff', is_filler ? at + 1 : at + 2 + size);
  }
  return {};
}

std::string_view exif_of_webp(std::string_view file) {
  for (std::size_t at = 12; at + 8 <= file.size();) {
    const std::size_t size = number_at(file, at + 4, 4, false);
    if (file.substr(at, 4) == "EXIF") return file.substr(at + 8, size);
    at += 8 + size + size % 2;
  }
  return {};
}

Pixels upright(Pixels pixels, std::string_view exif) {
  const std::size_t orientation = orientation_in(exif);
  if (orientation < 2 || orientation > 8) return pixels;
  // What is done to the stored picture: the flips come first.
  const bool flips_columns = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool flips_rows =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const bool transposes = orientation >= 5;
  const auto [height, width] = pixels.size;
  Pixels turned{transposes ? PictureSize{width, height} : pixels.size,
                std::vector<std::uint8_t>(pixels.rgb.size())};
  for (std::int64_t y = 0; y < height; ++y) {
    for (std::int64_t x = 0; x < width; ++x) {
      std::int64_t row = flips_rows ? height - 1 - y : y;
      std::int64_t column = flips_columns ? width - 1 - x : x;
      if (transposes) std::swap(row, column);
      std::copy_n(pixels.rgb.begin() + 3 * (y * width + x), 3,
                  turned.rgb.begin() + 3 * (row * turned.size.width + column));
    }
  }
  return turned;
}

}  // namespace ftune
