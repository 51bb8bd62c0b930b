// Attention on the CPU. Like the kernels, it keeps each row's log-sum-exp for the backward pass.
#pragma once

#include "ops/attention.hpp"

namespace ftune::ops {

// As `attention` and `attention_backward`, but the keys lie as `masking.keys` has them.
void cpu_attention(const Heads& heads, const AttentionMask& masking,
                   const AttentionOutput& attended);
void cpu_attention_backward(const Heads& heads, const AttentionMask& masking,
                            const AttentionOutput& attended, const Tensor& output_gradient,
                            const Heads& gradients);

}  // namespace ftune::ops
