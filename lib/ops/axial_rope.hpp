// RoPE for tokens that have a position on each of several axes: a vision tower's 2D RoPE, and
// Qwen's M-RoPE.
#pragma once

#include "tensor/tensor.hpp"

namespace ftune::ops {

struct AxialRotation {
  Tensor positions;    // Contiguous int64 [axes, tokens]
  Tensor axes;         // int64 [pairs]: whose position each pair takes.
  Tensor frequencies;  // fp32 [pairs]. With fewer than fill a head, its last elements stay.
  // What is rotated is cut into this many parts, each of which pairs its first half with its
  // second.
  std::int64_t parts = 1;
  double amplitude = 1;
};

// In place, on [tokens, heads, head_size] with the heads side by side. With `backward` it rotates
// the other way, which is its backward pass.
void axial_rope(const Tensor& heads, const AxialRotation& rotation, bool backward = false);

}  // namespace ftune::ops
