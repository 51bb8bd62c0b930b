#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// fp32 numbers; or, if there are scales, codes of a dynamic book (kernels/code_book.hpp).
struct Moment {
  void* values;
  float* scales;
};

// All but `value` are contiguous and have value.rows · value.columns elements.
struct TrainedTensor {
  float* master;
  float* gradient;
  Moment mean;
  Moment square;
  Matrix value;  // The copy that the model computes with. It may be the master itself.
  bool decays;
};

// The work of one block: up to kChunk elements of one tensor.
inline constexpr std::int64_t kChunk = 4096;
struct Chunk {
  std::int64_t tensor;
  std::int64_t first;
};

struct AdamWSettings {
  double rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  double max_gradient_norm;  // Infinity for no clipping.
};

// The loss scale, a power of two, keeps small gradients from vanishing in fp16.
inline constexpr float kFirstLossScale = 0x1p14F;
inline constexpr float kLowestLossScale = 1;
inline constexpr float kHighestLossScale = 0x1p16F;
inline constexpr std::int64_t kGoodStepsToDouble = 200;

// Follows one step's outcome. Returns whether the scale was lowered.
constexpr bool adapt_loss_scale(float& scale, std::int64_t& good_steps, bool applied,
                                bool overflowed) {
  if (overflowed) {
    good_steps = 0;
    if (scale <= kLowestLossScale) return false;
    scale /= 2;
    return true;
  }
  if (applied && ++good_steps >= kGoodStepsToDouble) {
    good_steps = 0;
    if (scale < kHighestLossScale) scale *= 2;
  }
  return false;
}

// All pointers are to device memory.
struct AdamW {
  AdamWSettings settings;
  Type value_type;
  const TrainedTensor* tensors;
  const Chunk* chunks;
  std::int64_t chunk_count;
  double* partials;  // [chunk_count] of scratch.
  const double* loss;
  bool rehearse;             // Try the update first, and refuse it if a result would not be finite.
  std::int64_t* updates;     // How many were applied so far. Counts this one if it is.
  float* loss_scale;         // The gradients are this many times too large.
  std::int64_t* good_steps;  // Null if the scale is fixed.
  double* gradient_norm;     // Written: the norm before clipping.
  double* applied;           // Written: 1, or 0 if the update was refused.
  double* lowered_scale;     // Written: 1 or 0.
};

// An update is these three in turn. Ranks that each have a share of the tensors pool what one
// stage wrote before they start the next.
void adamw_measure(const AdamW& job, Stream stream);  // Writes `partials`: sums of squares.
void adamw_judge(const AdamW& job, Stream stream);    // Writes `gradient_norm` and `applied`.
// Clips the gradients and applies them, if `applied` says so. Zeroes them anyway.
void adamw_apply(const AdamW& job, Stream stream);

}  // namespace ftune::kernels
