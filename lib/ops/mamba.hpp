// Mamba-2, between its two projections. A row of the input is [z, x, B, C, δ]. x, B and C go
// through a causal convolution and SiLU; then, for each head, with Δ = softplus(δ + dt_bias):
//
//     S ← exp(−Δ · e^a_log) · S + Δ · x · Bᵀ          y = S · C + skip · x
//
// The output is y · SiLU(z) under an RMSNorm for each group. It repeats bit for bit, backward too.
#pragma once

#include <cstdint>

#include "ops/recurrent.hpp"

namespace ftune::ops {

struct MambaShape {
  std::int64_t heads = 0;
  std::int64_t head_size = 0;
  std::int64_t groups = 0;  // Runs of heads that share B and C.
  std::int64_t state_size = 0;
  std::int64_t taps = 0;
  double dt_min = 0;  // Δ is kept within these.
  double dt_max = 0;
  double epsilon = 0;

  std::int64_t outputs() const { return heads * head_size; }
  std::int64_t channels() const { return outputs() + 2 * groups * state_size; }
  std::int64_t inputs() const { return outputs() + channels() + heads; }
  // A sequence's recurrent state: the convolution's last inputs, and S.
  std::int64_t state_elements() const { return (taps - 1) * channels() + outputs() * state_size; }
};

struct MambaWeights {
  Tensor filter;       // [channels, 1, taps]
  Tensor filter_bias;  // [channels], or undefined.
  Tensor dt_bias;      // [heads], as are the next two.
  Tensor a_log;
  Tensor skip;
  Tensor norm;  // [outputs]
};

struct Mamba {
  MambaShape shape;
  MambaWeights weights;
  MambaWeights gradients;  // fp32, added to; undefined for frozen weights.
};

// Whether there are kernels for this shape in this type.
bool has_kernels(const MambaShape& shape, at::ScalarType type);

// If `states` are defined, they are set to where each segment ends. Returns scratch memory with y,
// which only `mamba_backward` reads.
Tensor mamba(const Tensor& input, const Mamba& mixer, const Batch& batch, const Tensor& output,
             const RecurrentStates& states = {});

// Writes `output` again in passing, if that is defined. It overwrites `scanned`, which is what
// `mamba` returned; if that is undefined, it computes the same again.
void mamba_backward(const Tensor& input, const Mamba& mixer, const Batch& batch,
                    const Tensor& scanned, const MixerGradients& gradients, const Tensor& output);

// Each row is the next token of a sequence of its own.
void mamba_step(const Tensor& input, const Mamba& mixer, const RecurrentStates& states,
                const Tensor& output);

}  // namespace ftune::ops
