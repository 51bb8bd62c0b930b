#pragma once

#include <span>

#include "support/json.hpp"
#include "support/picture.hpp"

namespace ftune {

// Gives a line of replies or completions small copies of the first few, for the report.
void add_thumbnails(Json& line, std::span<const Picture> pictures);

}  // namespace ftune
