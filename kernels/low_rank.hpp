// A LoRA adapter's products with a wide matrix, in one trip through it. They need Ampere or later,
// and bf16 or fp16.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "kernels/gate.hpp"
#include "kernels/mask.hpp"
#include "kernels/matrix.hpp"

namespace ftune::kernels {

inline constexpr int kMostLowRanks = 3;  // In one call.
inline constexpr int kHighestRank = 128;
inline constexpr int kHighestRankForBoth = 32;  // For both halves in one trip.
inline constexpr int kRankChunk = 16;

// The rank of the kernel that takes adapters of up to `rank`.
constexpr int padded_rank(std::int64_t rank) {
  return std::max(kRankChunk, static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(rank))));
}

// [width, rank], laid out either way.
struct Tall {
  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t rank_stride = 0;
};

// [tokens, rank] as kernels read it: in whole packs, and so with any neighbours that share them.
struct Window {
  Matrix packs;   // From the start of the first pack to the last rank.
  int first = 0;  // The column of the first rank.
};

// Either half is left out by leaving its result null.
struct LowRank {
  Matrix wide;  // [tokens, width]
  Mask mask;    // What the products see of it.
  int rank;

  // product = product_scale · wide · factor. Its columns after the rank's get zeros.
  Tall factor;
  float product_scale;
  Matrix product;
  Matrix copy;  // Optional: the product's first columns again.

  // gradient += gradient_scale · wideᵀ · partner, in fp32.
  Window partner;
  float gradient_scale;
  Tall gradient;

  float* product_partials;
  float* gradient_partials;
};

// Writes `gate.wide` and `up.wide` as `gate_backward` does. `output_gradient` may be `gate.wide`,
// and `output.wide` a half of `gate_up`: a thread writes only the packs that it has read.
struct GateLowRankBackward {
  Activation activation;
  Matrix gate_up;
  Matrix output_gradient;
  LowRank gate;
  LowRank up;
  LowRank output;
};

// A thread block takes some tokens, and gives their products alone. All jobs have the same shape.
namespace by_rows {

inline constexpr int kMostSplits = 16;
inline constexpr std::int64_t kMostPartialRows = 40'960;
constexpr std::int64_t product_partials_size(std::int64_t tokens, int rank) {
  return std::min(kMostSplits * tokens, kMostPartialRows) * rank;
}

// The factor is a transposed matrix in whole packs. The second writes `output.wide` as `gate` does.
void low_rank(std::span<const LowRank> jobs, Stream stream);
void gate_low_rank(Activation activation, const Matrix& gate_up, const LowRank& output,
                   Stream stream);

// The factors are matrices in whole packs. Of `output` it writes the wide matrix and no more.
// Says whether the card has the shared memory, and does nothing if it hasn't.
bool gate_low_rank_backward(const GateLowRankBackward& job, Stream stream);

}  // namespace by_rows

// A thread block takes a band of columns, and gives their gradients, with any products.
namespace by_columns {

inline constexpr std::int64_t kWideBand = 512;
inline constexpr std::int64_t kNarrowBand = 256;
inline constexpr std::int64_t kMostBlocks = 192;
constexpr std::int64_t product_partials_size(std::int64_t tokens, std::int64_t width, int rank,
                                             bool with_gate) {
  const std::int64_t band = with_gate ? kNarrowBand : kWideBand;
  return (width + band - 1) / band * tokens * rank;
}
constexpr std::int64_t gradient_partials_size(std::int64_t width, int rank, bool wide_bands) {
  return (2 * width + kMostBlocks * (wide_bands ? kWideBand : kNarrowBand)) * rank;
}

// All have the same tokens and the same halves.
void low_rank(std::span<const LowRank> jobs, Stream stream);

// Both halves of `gate` and `up`. Of `output` it gives the gradient, and writes no wide matrix.
void gate_low_rank_backward(const GateLowRankBackward& job, Stream stream);

}  // namespace by_columns

// wide += scale · Σ mask ⊙ (left · right)
struct DroppedTerms {
  struct Term {
    Window left;
    Matrix right;  // [rank, width], in whole packs.
    Mask mask;
  };
  static constexpr int kMostChunks = 12;  // Of kRankChunk columns, in all the windows.

  Matrix wide;
  float scale;
  int count;
  std::array<Term, kMostLowRanks> terms;
};
void add_dropped(const DroppedTerms& job, Stream stream);

}  // namespace ftune::kernels
