#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// All are [tokens, width], but `weight` and `bias`: [1, width]. The width is at most kWidestNorm.
// For their types, see ops/layer_norm.hpp.
struct AddLayerNorm {
  Matrix residual;
  Matrix branch;  // Optional. Without it, `sum` is not written.
  Matrix weight;
  Matrix bias;
  float epsilon;
  Matrix sum;
  Matrix normed;
};
void add_layer_norm(const AddLayerNorm& job, Stream stream);

struct AddLayerNormBackward {
  Matrix sum;
  Matrix weight;
  float epsilon;
  Matrix normed_gradient;
  Matrix sum_gradient;  // Added to.
  // Each is optional. fp32 [any, width], alike: its rows sum to that parameter's gradient.
  Matrix weight_partials;
  Matrix bias_partials;
};
void add_layer_norm_backward(const AddLayerNormBackward& job, Stream stream);

}  // namespace ftune::kernels
