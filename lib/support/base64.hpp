#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ftune {

std::string to_base64(std::string_view bytes);

// Nothing if `text` isn't base64. It may be broken into lines.
std::optional<std::string> from_base64(std::string_view text);

}  // namespace ftune
