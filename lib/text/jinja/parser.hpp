#pragma once

#include <string_view>

#include "text/jinja/syntax.hpp"

namespace ftune::jinja {

// Throws a Fault with the line of the first mistake.
Body parse(std::string_view source);

}  // namespace ftune::jinja
