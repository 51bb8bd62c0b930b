#pragma once

#include <cstddef>
#include <string_view>

namespace ftune {

// A half-open range of byte offsets into a text.
struct Span {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::string_view of(std::string_view text) const { return text.substr(begin, end - begin); }

  friend bool operator==(const Span&, const Span&) = default;
};

}  // namespace ftune
