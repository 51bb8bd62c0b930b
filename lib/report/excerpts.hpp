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

}  // namespace ftune
