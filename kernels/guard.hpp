// All pointers are to device memory.
#pragma once

#include "kernels/trained_tensors.hpp"

namespace ftune::kernels {

// As torch's clip_grad_norm_. `max_norm` is infinity for no clipping.
constexpr double clipping_factor(double norm, double max_norm) {
  const double factor = max_norm / (norm + 1e-6);
  return factor < 1 ? factor : 1;
}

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

// Writes one sum for each chunk. Ranks that each have a share of the tensors then add theirs up.
void sum_gradient_squares(const TrainedTensors& tensors, double* squares, Stream stream);

struct GuardJudge {
  const double* squares;
  std::int64_t count;
  const double* loss;
  const float* loss_scale;  // The gradients are this many times too large.
  double max_gradient_norm;
  double* gradient_norm;    // Written: the norm before clipping.
  double* gradient_factor;  // Written: what clips the gradients and takes the scale out.
  double* applied;          // Written: 1, or 0 if the step is refused.
};
void judge_step(const GuardJudge& job, Stream stream);

struct GuardRescale {
  const double* loss;
  const double* gradient_norm;
  const double* applied;
  float* loss_scale;
  std::int64_t* good_steps;
  double* lowered_scale;  // Written: 1 or 0.
};
void rescale_loss(const GuardRescale& job, Stream stream);

}  // namespace ftune::kernels
