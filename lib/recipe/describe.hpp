#pragma once

#include <string>
#include <string_view>

namespace ftune::recipe {

// Lines of at most 80 columns, each starting with `margin`.
std::string wrap(const std::string& paragraph, std::string_view margin);

}  // namespace ftune::recipe
