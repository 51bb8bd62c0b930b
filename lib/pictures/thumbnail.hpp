#pragma once

#include <string>

#include "support/picture.hpp"

namespace ftune {

// A small JPEG of the picture as a data: URL, without any of the file's metadata. Throws InputError
// if the file can't be read.
std::string thumbnail_url(const Picture& picture);

}  // namespace ftune
