#pragma once

#include "kernels/trained_tensors.hpp"

namespace ftune::kernels {

// fp32 numbers; or, if there are scales, codes of a dynamic book (kernels/code_book.hpp).
struct Moment {
  void* values;
  float* scales;
};

struct Moments {
  Moment mean;
  Moment square;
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
