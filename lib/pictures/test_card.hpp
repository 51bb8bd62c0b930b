#pragma once

#include <string>

#include "support/picture.hpp"

namespace ftune {

// A PNG file of four rows of four colours.
std::string test_card(PictureSize size);

}  // namespace ftune
