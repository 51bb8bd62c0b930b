// A message's content stays one string while a row is read. A picture stands in it as a mark, and
// so follows its message wherever that is moved or left out. A mark first holds the row's own part,
// and, once the picture is read, its digest and its size.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "support/json.hpp"
#include "support/picture.hpp"
#include "text/span.hpp"

namespace ftune {

// Whether it is a part of a message's content that stands for a picture.
bool is_picture_part(const Json& part);
// The same of anything within it.
bool holds_picture_part(const Json& value);

std::string mark_of_part(const Json& part);
std::string mark_of(const Picture& picture);
bool has_picture_mark(std::string_view text);

// `text`, with what `replacement` gives for each part that a mark still holds.
std::string replace_parts(std::string_view text,
                          const std::function<std::string(const Json& part)>& replacement);

// Those that were read, in order, each with only its digest and its size.
std::vector<Picture> marked_pictures(const Json& messages);

// The text before, between and after the marks. Some of it may be empty.
std::vector<Span> text_around_marks(std::string_view text);

// As templates and rewards take it: parts of the types "text" and "image".
Json as_content_parts(std::string_view text);

// Throws InputError for text that poses as a mark.
[[noreturn]] void refuse_forged_mark();

}  // namespace ftune
