#pragma once

#include "kernels/fp8.hpp"
#include "kernels/matrix.hpp"

namespace ftune::kernels {

inline constexpr std::int64_t kWidestNorm = 16384;

// All are [tokens, width], but `weight`: [1, width]. For their types, see ops/norm.hpp.
struct AddNorm {
  Matrix residual;
  Matrix branch;  // Optional. Without it, `sum` is not written.
  Matrix weight;
  float epsilon;
  float offset;  // Added to the weight.
  Matrix sum;
  Matrix normed;
  Fp8 quantized;  // Optional: `normed` again.
};
void add_norm(const AddNorm& job, Stream stream);

struct AddNormBackward {
  Matrix sum;
  Matrix weight;
  float epsilon;
  float offset;
  Matrix normed_gradient;
  Matrix sum_gradient;     // Added to.
  Matrix normed;           // Optional. Computed again, so that nobody has to keep it.
  Matrix weight_partials;  // Optional. fp32 [any, width]: its rows sum to the weight's gradient.
};
void add_norm_backward(const AddNormBackward& job, Stream stream);

}  // namespace ftune::kernels
