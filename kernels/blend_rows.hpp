#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// output[i] = input[i] + Σ_t weights[t, i] · table[indices[t, i]]
struct BlendRows {
  Matrix input;
  Matrix table;
  const std::int64_t* indices;  // [terms, rows], as are the weights.
  const float* weights;
  int terms;
  Matrix output;
};
void blend_rows(const BlendRows& job, Stream stream);

}  // namespace ftune::kernels
