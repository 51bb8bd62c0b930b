// An example's pictures among a data set's bytes.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/picture.hpp"

namespace ftune {

// Empty for no pictures.
std::string pack_pictures(std::span<const Picture> pictures);
std::vector<Picture> unpack_pictures(std::string_view bytes);

}  // namespace ftune
