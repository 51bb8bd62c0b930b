#pragma once

#include <span>
#include <string>

namespace ftune {

// Throws InputError with the way to do what `word` seems to ask for, or the nearest of `commands`.
[[noreturn]] void refuse_command(const std::string& word, std::span<const std::string> commands);

}  // namespace ftune
