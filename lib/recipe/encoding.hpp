#pragma once

#include <string>
#include <string_view>

#include "support/files.hpp"

namespace ftune::recipe {

// A file in UTF-8 or UTF-16, with any line ends, as UTF-8 with "\n" and no byte-order mark.
// Throws InputError with the line of a byte that is not text.
std::string read_text(const Path& file);

}  // namespace ftune::recipe
