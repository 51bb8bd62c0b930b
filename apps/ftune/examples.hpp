#pragma once

#include <string>
#include <string_view>

namespace ftune {

// The examples at the foot of a command's --help. The program's own has an empty name.
std::string examples_of(std::string_view command);

}  // namespace ftune
