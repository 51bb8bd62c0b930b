// Functions of each element alone. All matrices are [rows, width], and of one type. Each op writes
// its last argument, which may be one of the others.
#pragma once

#include "tensor/tensor.hpp"

namespace ftune::ops {

// x · Φ(x), exactly or through tanh.
void gelu(const Tensor& input, bool tanh, const Tensor& output);
void gelu_backward(const Tensor& input, bool tanh, const Tensor& output_gradient,
                   const Tensor& input_gradient);

// fp32 [1] each.
struct Bounds {
  Tensor least;
  Tensor most;
};
// NaN stays NaN. An element that lies on a bound passes its gradient on.
void clamp(const Tensor& input, const Bounds& bounds, const Tensor& output);
void clamp_backward(const Tensor& input, const Bounds& bounds, const Tensor& output_gradient,
                    const Tensor& input_gradient);

// (factor · x − bias) · scale
struct Standardization {
  double factor = 1;
  Tensor bias;  // fp32 [width], as is the scale.
  Tensor scale;
};
void standardize(const Tensor& input, const Standardization& standardization, const Tensor& output);
void standardize_backward(const Standardization& standardization, const Tensor& output_gradient,
                          const Tensor& input_gradient);

}  // namespace ftune::ops
