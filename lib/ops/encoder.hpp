// LayerNorm and plain GELU, which vision encoders have. All matrices are [rows, width].
#pragma once

#include "tensor/parameter.hpp"

namespace ftune::ops {

struct LayerNorm {
  Parameter weight;
  Parameter bias;
  double epsilon = 0;
};

Tensor layer_norm(const Tensor& input, const LayerNorm& norm);
// Returns the input's gradient, and adds to those of any trained parameters.
Tensor layer_norm_backward(const Tensor& input, const LayerNorm& norm, const Tensor& gradient);

// With `gradient`, which is the output's, it gives the input's gradient instead.
Tensor gelu(const Tensor& input, bool tanh, const Tensor& gradient = {});

}  // namespace ftune::ops
