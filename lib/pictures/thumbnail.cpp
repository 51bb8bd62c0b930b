#include "pictures/thumbnail.hpp"

#include <algorithm>
#include <utility>

#include "pictures/decode.hpp"
#include "pictures/formats.hpp"
#include "pictures/lanczos.hpp"
#include "support/base64.hpp"
#include "support/files.hpp"

namespace ftune {

std::string thumbnail_url(const Picture& picture) {
  constexpr std::int32_t longest = 192;
  Pixels pixels = decode_picture(picture.read_bytes());
  const auto [height, width] = pixels.size;
  const std::int64_t side = std::max({height, width, longest});
  const auto scaled = [&](std::int64_t one) {
    return std::max(1, static_cast<std::int32_t>(one * longest / side));
  };
  pixels = resize_with_lanczos(std::move(pixels), {scaled(height), scaled(width)});
  return "data:image/jpeg;base64," + to_base64(write_jpeg(pixels));
}

}  // namespace ftune
