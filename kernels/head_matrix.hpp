#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// A matrix whose heads need not be neighbours, as where each query is followed by its gate.
// `columns` counts only the heads' own.
struct HeadMatrix : Matrix {
  int head_size = 0;
  int head_stride = 0;

  constexpr std::int64_t place_of(std::int64_t head, int offset) const {
    return head * head_stride + offset;
  }
};

}  // namespace ftune::kernels
