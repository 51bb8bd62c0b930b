#pragma once

#include <string>
#include <string_view>

namespace ftune {

// `text` as one word of a command that the user may paste into a POSIX shell.
std::string shell_word(std::string_view text);

}  // namespace ftune
