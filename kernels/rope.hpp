#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// A head's size is a multiple of 2·kPack, and at most this.
inline constexpr int kWidestHead = 512;

struct Rotation {
  const std::int64_t* positions;  // [tokens]
  const float* frequencies;       // [head_size / 2]
  int head_size;
  Matrix norm_weight;  // Optional. [1, head_size]: RMSNorm of each head, before it is rotated.
  float epsilon;
  float offset;  // Added to that weight.
};

// `input` and `output` are [tokens, heads · head_size], and may be the same memory.
struct Rope {
  Rotation rotation;
  Matrix input;
  Matrix output;
};
void rope(const Rope& job, Stream stream);

struct RopeBackward {
  Rotation rotation;
  Matrix input;  // Read only when there is a norm.
  Matrix output_gradient;
  Matrix input_gradient;
  Matrix weight_partials;  // Optional. fp32 [any, head_size]: its rows sum to the norm's gradient.
};
void rope_backward(const RopeBackward& job, Stream stream);

}  // namespace ftune::kernels
