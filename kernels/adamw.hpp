#pragma once

#include "kernels/trained_tensors.hpp"

namespace ftune::kernels {

// In 8 bits, they are codes of a dynamic book: see kernels/code_book.hpp.
enum class MomentStorage { fp32, bf16, eight_bits };

struct Moment {
  void* values;       // They may lie in pinned host memory.
  float* scales;      // In 8 bits.
  std::uint64_t key;  // In bf16: with the count of updates, it gives the rounding's noise.
};

struct Moments {
  Moment mean;
  Moment square;
  MomentStorage storage;
  std::int64_t offset;  // Of a shard's first element in its whole, so that ranks change no noise.
};

struct AdamWSettings {
  double rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
};

// All pointers are to device memory.
struct AdamW {
  AdamWSettings settings;
  TrainedTensors all;
  const Moments* moments;         // For each tensor.
  std::int64_t* updates;          // How many were applied so far. Counts this one if it is.
  const double* gradient_factor;  // These two are the guard's verdict: see kernels/guard.hpp.
  double* applied;
};

// Tries the update, and clears `applied` if a result would not be finite.
void adamw_rehearse(const AdamW& job, Stream stream);
// Applies the gradients, if `applied` says so. Zeroes them anyway.
void adamw_apply(const AdamW& job, Stream stream);

}  // namespace ftune::kernels
