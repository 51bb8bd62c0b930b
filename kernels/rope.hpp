#pragma once

#include "kernels/head_matrix.hpp"
#include "kernels/kv_cache.hpp"

namespace ftune::kernels {

// A head's size, and that of its rotated part, is a multiple of 2·kPack, and at most this.
inline constexpr int kWidestHead = 512;

struct Rotation {
  const std::int64_t* positions;  // [tokens], or with `axes`, [axes, tokens]
  const std::int64_t* axes;       // Optional. [rotated / 2]: whose position each pair takes.
  std::int64_t tokens;
  const float* frequencies;  // [rotated / 2]
  int head_size;
  int rotated;  // The first so many of a head's elements.
  float amplitude;
  Matrix norm_weight;  // Optional. [1, head_size]: RMSNorm of each head, before it is rotated.
  float epsilon;
  float offset;  // Added to that weight.
};

// `input` and `output` may be the same memory.
struct Rope {
  Rotation rotation;
  HeadMatrix input;
  HeadMatrix output;
};
void rope(const Rope& job, Stream stream);

// Queries, keys and values. The outputs of the last two are the KV cache, with a row for each slot.
// No rotation has axes.
struct RopeIntoCache {
  Rope parts[3];
  PagedKv paged;
};
void rope_into_cache(const RopeIntoCache& job, Stream stream);

struct RopeBackward {
  Rotation rotation;
  HeadMatrix input;  // Read only when there is a norm.
  HeadMatrix output_gradient;
  HeadMatrix input_gradient;
  Matrix weight_partials;  // Optional. fp32 [any, head_size]: its rows sum to the norm's gradient.
};
void rope_backward(const RopeBackward& job, Stream stream);

}  // namespace ftune::kernels
