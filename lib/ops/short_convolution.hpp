// The gated short convolution: C ⊙ conv(B ⊙ x), causal and for each channel by itself. A row of the
// input is B, C and x, side by side. ops/recurrent.hpp describes segments and states.
#pragma once

#include "ops/recurrent.hpp"

namespace ftune::ops {

struct ShortConvolution {
  Tensor filter;  // [width, 1, taps]
  Tensor bias;    // Optional: [width].
  // In fp32, and added to; undefined for a frozen weight.
  Tensor filter_gradient;
  Tensor bias_gradient;

  std::int64_t width() const { return filter.size(0); }
  std::int64_t taps() const { return filter.size(2); }
  std::int64_t state_elements() const { return (taps() - 1) * width(); }
  bool has_kernels() const { return width() % kernels::kPack == 0 && taps() <= kernels::kMostTaps; }
};

// If `states` are defined, they are set to where each segment ends.
void short_convolution(const Tensor& input, const ShortConvolution& mixer, const Batch& batch,
                       const Tensor& output, const RecurrentStates& states = {});

// Writes `output` again, if that is defined.
void short_convolution_backward(const Tensor& input, const ShortConvolution& mixer,
                                const Batch& batch, const MixerGradients& gradients,
                                const Tensor& output);

// Each row is the next token of a sequence of its own.
void short_convolution_step(const Tensor& input, const ShortConvolution& mixer,
                            const RecurrentStates& states, const Tensor& output);

}  // namespace ftune::ops
