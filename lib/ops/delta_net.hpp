// Gated DeltaNet, the linear attention of Qwen3.5, between its projections. A row of the input is
// [z, q, k, v, b, a]. q, k and v go through a causal convolution and SiLU, and each head of q and k
// is scaled to unit length. Then, for each value head, the gated delta rule:
//
//     α = exp(−e^a_log · softplus(a + dt_bias))          β = sigmoid(b)
//     S ← α·S + β·k·(v − α·Sᵀ·k)ᵀ                        o = Sᵀ·q / √key_size
//
// The output is each head's RMSNorm of o, times SiLU(z) or σ(z). It repeats bit for bit, backward
// too.
#pragma once

#include <cstdint>

#include "ops/recurrent.hpp"

namespace ftune::ops {

struct DeltaShape {
  std::int64_t key_heads = 0;  // Neighbouring value heads share one, and its query.
  std::int64_t key_size = 0;
  std::int64_t value_heads = 0;
  std::int64_t value_size = 0;
  std::int64_t taps = 0;
  double epsilon = 0;
  bool sigmoid_gate = false;

  std::int64_t outputs() const { return value_heads * value_size; }
  std::int64_t channels() const { return 2 * key_heads * key_size + outputs(); }
  std::int64_t inputs() const { return outputs() + channels() + 2 * value_heads; }
  // A sequence's recurrent state: the convolution's last inputs, and each head's Sᵀ.
  std::int64_t state_elements() const { return (taps - 1) * channels() + outputs() * key_size; }
};

struct DeltaWeights {
  Tensor filter;   // [channels, 1, taps]
  Tensor dt_bias;  // [value_heads], as is the next.
  Tensor a_log;
  Tensor norm;  // [value_size]
};

struct DeltaNet {
  DeltaShape shape;
  DeltaWeights weights;
  DeltaWeights gradients;  // fp32, added to; undefined for frozen weights.
};

// Whether there are kernels for this shape in this type.
bool has_kernels(const DeltaShape& shape, at::ScalarType type);

// If `states` are defined, they are set to where each segment ends. With `keeps`, it returns what
// saves the backward pass from computing it again, which changes no bit.
Tensor delta_net(const Tensor& input, const DeltaNet& mixer, const Batch& batch,
                 const Tensor& output, const RecurrentStates& states = {}, bool keeps = false);

// It overwrites `kept`, which may be undefined. It writes `output` again if that is defined.
void delta_net_backward(const Tensor& input, const DeltaNet& mixer, const Batch& batch,
                        const MixerGradients& gradients, const Tensor& output,
                        const Tensor& kept = {});

// Each row is the next token of a sequence of its own.
void delta_net_step(const Tensor& input, const DeltaNet& mixer, const RecurrentStates& states,
                    const Tensor& output);

}  // namespace ftune::ops
