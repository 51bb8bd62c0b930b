#include "pictures/decode.hpp"

#include <algorithm>
#include <utility>

#include "pictures/exif.hpp"
#include "pictures/formats.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

StoredPicture read_any_format(std::string_view file, Reading reading) {
  if (file.starts_with("\xff\xd8\xff")) return read_jpeg(file, reading);
  if (file.starts_with("\x89PNG")) return read_png(file, reading);
  if (file.size() >= 12 && file.starts_with("RIFF") && file.substr(8, 4) == "WEBP")
    return read_webp(file, reading);
  if (file.empty()) throw InputError("is empty");
  if (file.starts_with("version https://git-lfs"))
    throw InputError("is only a Git LFS pointer; run `git lfs pull`");
  throw InputError("is not a JPEG, PNG or WebP file; convert it to one");
}

}  // namespace

void refuse_damage(std::string_view how) { throw InputError("is damaged: {}", how); }

PictureSize checked_size(std::int64_t height, std::int64_t width) {
  if (height < 1 || width < 1) refuse_damage("it has no pixels");
  if (height * width > kMostPicturePixels || std::max(height, width) > kLongestPictureSide) {
    throw InputError("has {} × {} pixels, and the limit is {} in all and {} a side; scale it down",
                     width, height, human_count(kMostPicturePixels),
                     human_count(kLongestPictureSide));
  }
  return {static_cast<std::int32_t>(height), static_cast<std::int32_t>(width)};
}

Pixels decode_picture(std::string_view bytes) {
  StoredPicture stored = read_any_format(bytes, Reading::decode);
  return upright(std::move(stored.pixels), stored.orientation);
}

PictureSize check_picture(std::string_view bytes) {
  const StoredPicture stored = read_any_format(bytes, Reading::check);
  return upright(stored.pixels.size, stored.orientation);
}

}  // namespace ftune
