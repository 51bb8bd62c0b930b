#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// All but `value` are contiguous and have value.rows · value.columns elements.
struct TrainedTensor {
  float* master;
  float* gradient;
  float* mean;
  float* square;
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

// All pointers are to device memory.
struct AdamW {
  AdamWSettings settings;
  Type value_type;
  const TrainedTensor* tensors;
  const Chunk* chunks;
  std::int64_t chunk_count;
  double* partials;  // [chunk_count] of scratch.
  const double* loss;
  bool rehearse;          // Try the update first, and refuse it if a result would not be finite.
  std::int64_t* updates;  // How many were applied so far. Counts this one if it is.
  double* gradient_norm;  // Written: the norm before clipping.
  double* applied;        // Written: 1, or 0 if the update was refused.
};

// Clips the gradients and applies them, unless they or the loss aren't finite. Zeroes them anyway.
void adamw(const AdamW& job, Stream stream);

}  // namespace ftune::kernels
