#pragma once

#include "ops/fp8.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

struct Norm {
  Tensor weight;  // [width]; if it is undefined, there is no norm, and the input is copied.
  Tensor weight_gradient;  // fp32 [width], added to; undefined for a frozen weight.
  double epsilon = 0;
  double offset = 0;                   // Added to the weight, in fp32.
  std::optional<at::ScalarType> type;  // Of the output, if there is no weight to say it.
};

// RMSNorm over the last dimension, in plain ATen and fp32.
Tensor rms_norm_reference(const Tensor& input, const Tensor& weight, const Norm& settings);

// Its backward pass, likewise. It adds to the weight's gradient, and gives the output again.
struct NormBackward {
  Tensor input_gradient;
  Tensor output;
};
NormBackward rms_norm_reference_backward(const Tensor& input, const Norm& norm,
                                         const Tensor& output_gradient);

// residual + branch, rounded as `add_norm` rounds it. `branch` may be undefined.
Tensor add(const Tensor& residual, const Tensor& branch);

// Room for the norm of `input`, or for a gradient of either: in the weight's type.
inline Tensor scratch_for(const Norm& norm, const Tensor& input) {
  const at::ScalarType type = (norm.weight.defined() ? norm.weight : input).scalar_type();
  return scratch(input.sizes(), input.options().dtype(norm.type.value_or(type)));
}

// Returns residual + branch, and writes its RMSNorm to `normed`. All are [tokens, width]; `branch`
// may be undefined. `quantized`, if defined, gets `normed` too. With a weight in fp16, the first
// two may be in fp32, and `normed` in either type.
Tensor add_norm(const Tensor& residual, const Tensor& branch, const Norm& norm,
                const Tensor& normed, const Fp8& quantized = {});

// Adds to `sum_gradient` what reaches `sum` through the norm. If `sum` is wider than the weight,
// each gradient may have either type. `normed` is undefined or from `scratch_for`, and gets the
// norm's output again, so that nobody has to keep it.
void add_norm_backward(const Tensor& sum, const Norm& norm, const Tensor& normed_gradient,
                       const Tensor& sum_gradient, const Tensor& normed = {});

}  // namespace ftune::ops
