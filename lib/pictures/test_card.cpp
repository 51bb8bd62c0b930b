#include "pictures/test_card.hpp"

#include <array>
#include <cstdint>
#include <vector>

#include <png.h>

#include "support/error.hpp"

namespace ftune {

std::string test_card(PictureSize size) {
  constexpr std::size_t kSide = 4;
  constexpr std::size_t kColours = kSide * kSide;
  std::array<std::uint8_t, 3 * kColours> palette{};
  for (std::size_t i = 0; i < palette.size(); ++i)
    palette[i] = static_cast<std::uint8_t>(37 * i * i + 101 * i);

  const auto height = static_cast<png_uint_32>(size.height);
  const auto width = static_cast<png_uint_32>(size.width);
  std::vector<std::uint8_t> colours(size.area());
  for (std::size_t i = 0; i < colours.size(); ++i) {
    const std::size_t row = i / width * kSide / height;
    colours[i] = static_cast<std::uint8_t>(row * kSide + i % width * kSide / width);
  }

  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.width = width;
  image.height = height;
  image.format = PNG_FORMAT_RGB_COLORMAP;
  image.colormap_entries = kColours;
  png_alloc_size_t length = 0;
  const auto write = [&](void* memory) {
    if (png_image_write_to_memory(&image, memory, &length, 0, colours.data(), 0, palette.data()) ==
        0)
      throw Error("libpng can't write a test card: {}", std::string(image.message));
  };
  write(nullptr);  // Only measures it.
  std::string file(length, '\0');
  write(file.data());
  return file;
}

}  // namespace ftune
