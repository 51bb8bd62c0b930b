// How a value in a row gives a picture. Nothing here opens a file.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "support/json.hpp"

namespace ftune {

// Under which an object has its picture's path or data. Null if it has none.
const char* key_of_source(const Json& value);

// Whether it is the base64 of a JPEG, PNG or WebP file, with no "data:" before it.
bool is_bare_base64(std::string_view text);

struct SeemingPicture {
  std::string path;  // Empty if the value holds the picture itself.
};

// If the value looks like a picture, or like a list of them, the first. A URL is none.
std::optional<SeemingPicture> seeming_picture(const Json& value);

// Whether the name ends as a picture's does, even in a format that ftune doesn't read.
bool has_picture_ending(std::string_view name);

}  // namespace ftune
