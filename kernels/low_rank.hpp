// A LoRA adapter's products with a wide matrix, in one trip through it. They need Ampere or later,
// and bf16 or fp16.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/gate.hpp"
#include "kernels/matrix.hpp"

namespace ftune::kernels {

// Ranks are multiples of kPack up to this.
inline constexpr int kHighestRank = 16;
inline constexpr int kMostLowRanks = 3;  // In one call.

// [width, rank], laid out either way.
struct Tall {
  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t rank_stride = 0;
};

// Either half is left out by leaving its result null.
struct LowRank {
  Matrix wide;  // [tokens, width]
  int rank;

  // product = product_scale · wide · factor. Its columns after the rank's get zeros.
  Tall factor;
  float product_scale;
  Matrix product;

  // gradient += gradient_scale · wideᵀ · partner, in fp32.
  Matrix partner;  // [tokens, rank]
  float gradient_scale;
  Tall gradient;

  float* product_partials;
  float* gradient_partials;
};

inline constexpr int kLowRankBand = 512;  // The columns of one thread block.
inline constexpr int kLowRankStep = 16;   // It takes this many tokens at a time.
inline constexpr int kMostLowRankBlocks = 192;

// How many floats each half needs for its partial sums.
constexpr std::int64_t low_rank_bands(std::int64_t width) {
  return (width + kLowRankBand - 1) / kLowRankBand;
}
constexpr std::int64_t product_partials_size(std::int64_t tokens, std::int64_t width) {
  return low_rank_bands(width) * (tokens + kLowRankStep) * kHighestRank;
}
constexpr std::int64_t gradient_partials_size(std::int64_t width) {
  return std::max<std::int64_t>(low_rank_bands(width), kMostLowRankBlocks) * kLowRankBand *
         kHighestRank;
}

// Both halves of each. All have the same tokens.
void low_rank(std::span<const LowRank> jobs, Stream stream);

// Writes `output.wide` as `gate` does, and its product. The activation is a gated one.
void gate_low_rank(Activation activation, const Matrix& gate_up, const LowRank& output,
                   Stream stream);

// Writes `gate.wide` and `up.wide` as `gate_backward` does, with both halves of each. Of `output`
// it gives the gradient alone, and neither reads nor writes the wide matrix. `output_gradient` may
// be `gate.wide`: a thread writes only the packs that it has read.
struct GateLowRankBackward {
  Activation activation;
  Matrix gate_up;
  Matrix output_gradient;
  LowRank gate;
  LowRank up;
  LowRank output;
};
void gate_low_rank_backward(const GateLowRankBackward& job, Stream stream);

}  // namespace ftune::kernels
