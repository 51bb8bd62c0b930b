#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

namespace ftune {

// The parts of `text` between marks; an empty text has none. This is std::views::split, whose
// parts aren't contiguous in GCC 11.
inline std::vector<std::string_view> split_at(std::string_view text, std::string_view mark) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; !text.empty() && start <= text.size();) {
    const std::size_t end = std::min(text.find(mark, start), text.size());
    parts.push_back(text.substr(start, end - start));
    start = end + mark.size();
  }
  return parts;
}

}  // namespace ftune
