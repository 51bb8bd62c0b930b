#pragma once

#include <cstddef>

namespace ftune {

// A half-open range of byte offsets into a text.
struct Span {
  std::size_t begin = 0;
  std::size_t end = 0;

  friend bool operator==(const Span&, const Span&) = default;
};

}  // namespace ftune
