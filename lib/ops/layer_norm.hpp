#pragma once

#include "tensor/parameter.hpp"

namespace ftune::ops {

struct LayerNorm {
  Parameter weight;  // [width], as is the bias.
  Parameter bias;
  double epsilon = 0;
};

// Returns residual + branch, and writes its LayerNorm to `normed`. All are [tokens, width];
// `branch` may be undefined. With a weight in fp16 the residual may be in fp32, and then the other
// two in either type.
Tensor add_layer_norm(const Tensor& residual, const Tensor& branch, const LayerNorm& norm,
                      const Tensor& normed);

// Adds to `sum_gradient` what reaches `sum` through the norm, and to any trained parameter's
// gradient. If `sum` is wider than the weight, each gradient may have either type.
void add_layer_norm_backward(const Tensor& sum, const LayerNorm& norm,
                             const Tensor& normed_gradient, const Tensor& sum_gradient);

}  // namespace ftune::ops
