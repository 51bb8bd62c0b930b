// How a branch reads from several residual streams, and writes to them. The streams lie side by
// side, as [tokens, streams · width]. Beside weights in fp16, the streams, `mixed` and `branch` may
// be in fp32.
#pragma once

#include "tensor/tensor.hpp"

namespace ftune::ops {

// mixed = the mean over the streams of normed · σ(gates). It is [tokens, width].
void mix_streams(const Tensor& normed, const Tensor& gates, const Tensor& mixed);

struct MixGradients {
  Tensor of_mixed;  // Given.
  Tensor of_normed;
  Tensor of_gates;
};
void mix_streams_backward(const Tensor& normed, const Tensor& gates, const MixGradients& gradients);

// Returns the streams, each plus 2 · σ(its logit) · branch. `logits` are fp32 [tokens, streams].
Tensor inject(const Tensor& streams, const Tensor& branch, const Tensor& logits);

struct InjectGradients {
  Tensor of_streams;  // Given. It is the same before and after.
  Tensor of_branch;
  Tensor of_logits;  // In the type of the others.
};
void inject_backward(const Tensor& branch, const Tensor& logits, const InjectGradients& gradients);

}  // namespace ftune::ops
