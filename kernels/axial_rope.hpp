#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

inline constexpr int kMostAxialPairs = 256;

// See ops/axial_rope.hpp.
struct AxialRope {
  Matrix input;                   // [tokens, heads · 2 · pairs]
  Matrix output;                  // It may be the input.
  const std::int64_t* positions;  // [axes, tokens]
  const std::int64_t* axes;       // [pairs]
  const float* frequencies;       // [pairs]
  int pairs;
  int apart;        // How far apart the two elements of a pair are. It divides `pairs`.
  float direction;  // 1, or -1 to rotate back.
};
void axial_rope(const AxialRope& job, Stream stream);

}  // namespace ftune::kernels
