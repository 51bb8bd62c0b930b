// See ops/elementwise.hpp.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// result = f(input), or with a gradient, that times f′(input). All are [rows, width].
struct Elementwise {
  Matrix input;
  Matrix output_gradient;  // Optional.
  Matrix result;           // It may be one of the others.
};

struct Gelu {
  bool tanh;
};
void elementwise(const Gelu& function, const Elementwise& job, Stream stream);

struct Clamp {
  const float* least;
  const float* most;
};
void elementwise(const Clamp& function, const Elementwise& job, Stream stream);

struct Standardize {
  float factor;
  const float* bias;  // [width], as is the scale.
  const float* scale;
};
void elementwise(const Standardize& function, const Elementwise& job, Stream stream);

}  // namespace ftune::kernels
