#include "data/pictures/stored.hpp"

#include "support/json.hpp"

namespace ftune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PictureSize, height, width)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PictureView, size, first_token, token_count)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Picture, digest, name, path, offset, byte_count, size, begin,
                                   end, views)

// MessagePack's strings hold any bytes.
std::string pack_pictures(std::span<const Picture> pictures) {
  std::string bytes;
  if (!pictures.empty())
    nlohmann::json::to_msgpack(std::vector<Picture>(pictures.begin(), pictures.end()), bytes);
  return bytes;
}

std::vector<Picture> unpack_pictures(std::string_view bytes) {
  if (bytes.empty()) return {};
  return nlohmann::json::from_msgpack(bytes.begin(), bytes.end()).get<std::vector<Picture>>();
}

}  // namespace ftune
