#include "data/pictures/thumbnails.hpp"

#include <algorithm>

#include "pictures/thumbnail.hpp"

namespace ftune {

void add_thumbnails(Json& line, std::span<const Picture> pictures) {
  constexpr std::size_t kMost = 4;
  for (const Picture& picture : pictures.first(std::min(pictures.size(), kMost)))
    line["pictures"].push_back(thumbnail_url(picture));
}

}  // namespace ftune
