// A vision tower's RoPE, in which a patch has a position on each of several axes.
#pragma once

#include "tensor/tensor.hpp"

namespace ftune::ops {

struct AxialRotation {
  Tensor positions;    // Contiguous int64 [axes, tokens]
  Tensor axes;         // int64 [head_size / 2]: whose position each pair takes.
  Tensor frequencies;  // fp32 [head_size / 2]
  // A head is cut into this many parts, each of which pairs its first half with its second.
  std::int64_t parts = 1;
};

// Both are [tokens, heads, head_size], with their heads side by side. They may be the same.
void axial_rope(const Tensor& heads, const AxialRotation& rotation, const Tensor& output);

// In place.
void axial_rope_backward(const Tensor& gradient, const AxialRotation& rotation);

}  // namespace ftune::ops
