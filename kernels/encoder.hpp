// What a vision encoder needs and a decoder doesn't.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

struct LayerNorm {
  Matrix input;   // [rows, width]
  Matrix weight;  // [1, width], as is the bias.
  Matrix bias;
  Matrix output;
  float epsilon;
};
void layer_norm(const LayerNorm& job, Stream stream);

// output = GELU(input), or with `output_gradient` the input's gradient.
struct Gelu {
  Matrix input;
  Matrix output_gradient;
  Matrix output;
  bool tanh;
};
void gelu(const Gelu& job, Stream stream);

// See ops/axial_rope.hpp. The two matrices are [tokens, heads · head_size], and may be the same.
struct AxialRope {
  Matrix input;
  Matrix output;
  const std::int64_t* positions;  // [axes, tokens]
  const std::int64_t* axes;       // [pairs]
  const float* frequencies;       // [pairs]
  int head_size;
  int pairs;
  int run;  // How far apart the two elements of a pair are.
  float cosine_factor;
  float sine_factor;
};
void axial_rope(const AxialRope& job, Stream stream);

}  // namespace ftune::kernels
