#pragma once

#include "ops/kv_cache.hpp"
#include "ops/norm.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

struct Rotation {
  Tensor positions;      // int64 [tokens], or with `axes`, contiguous [axes, tokens]
  Tensor frequencies;    // fp32 [pairs]. With fewer than fill a head, its last elements stay.
  Norm norm;             // Optional, and comes first. It is as wide as a head, or as all of them.
  double amplitude = 1;  // Multiplies what is rotated.
  Tensor axes;           // For M-RoPE, int64 [pairs]: whose position each pair takes.
};

// Rotary positions (RoPE) for `heads`: [tokens, heads, head_size]. With no norm, the backward pass
// has no use for the input, so it is rotated in place and returned.
Tensor rope(const Tensor& heads, const Rotation& rotation);

// Writes `input_gradient`, which may be `output_gradient` itself. `heads` is what `rope` was given.
void rope_backward(const Tensor& heads, const Rotation& rotation, const Tensor& output_gradient,
                   const Tensor& input_gradient);

// For a decoding step: `rope` of all three, with the keys and values stored in the KV cache.
// Returns the queries. No norm may be wider than a head, and no rotation have axes.
struct Unrotated {
  Tensor heads;
  Rotation rotation;
};
Tensor rope_into_cache(const Unrotated& queries, const Unrotated& keys, const Unrotated& values,
                       const PagedKv& paged);

// Sharpens attention far into a sequence, by 1 + strength · ln(1 + ⌊position / span⌋).
struct QueryScaling {
  double strength = 0;
  std::int64_t span = 0;
};
// In place, on [tokens, heads, head_size]. It is its own backward pass.
void scale_queries(const Tensor& queries, const Tensor& positions, const QueryScaling& scaling);

}  // namespace ftune::ops
