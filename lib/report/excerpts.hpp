// Users' and models' text, as a report shows it.
#pragma once

#include <string>

#include "support/json.hpp"

namespace ftune {

// Printable, and without the middle of a long text.
std::string shortened(std::string text);

// A string as it is, and anything else as JSON.
std::string text_of(const Json& value);

// Of text, or of a list of messages.
std::string prompt_text(const Json& prompt);

// Of a line of replies or completions. Only a JPEG that the line itself holds gets into a page.
Json thumbnails_in(const Json& line);

// Whether its prompt has a picture, and the line has no thumbnail of it.
bool lacks_thumbnails(const Json& line);

}  // namespace ftune
