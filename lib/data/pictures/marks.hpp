// A message's content stays one string while a row is read. A picture stands in it as a mark that
// holds its digest and its size, and so follows its message wherever that is moved or left out.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/json.hpp"
#include "support/picture.hpp"
#include "text/span.hpp"

namespace ftune {

std::string mark_of(const Picture& picture);
bool has_picture_mark(std::string_view text);

// In order, each with only its digest and its size.
std::vector<Picture> marked_pictures(const Json& messages);

// The text before, between and after the marks. Some of it may be empty.
std::vector<Span> text_around_marks(std::string_view text);

// As templates and rewards take it: parts of the types "text" and "image".
Json as_content_parts(std::string_view text);

}  // namespace ftune
