// Sending each token through a few of many experts. Its copies are sorted by expert, so that one
// grouped product serves them all. There are no kernels for these yet.
#pragma once

#include <cstdint>

#include "ops/matmul.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

struct Routing {
  std::int64_t experts = 0;
  std::int64_t chosen = 0;  // For each token.
  bool sigmoid = false;     // Scores each expert alone, rather than by a softmax.
  bool normalizes = false;  // Whether a token's weights sum to `scale`.
  double scale = 1;
  // Experts are chosen within the best `kept_groups`, by the sum of each one's two best scores.
  std::int64_t groups = 1;
  std::int64_t kept_groups = 1;
};

struct Route {
  Tensor scores;   // fp32 [tokens, experts]
  Tensor experts;  // int64 [tokens, chosen]
  Tensor weights;  // fp32 [tokens, chosen]
  Tensor copies;   // int64 [tokens, chosen]: the row of each copy,
  Tensor tokens;   // int64 [tokens · chosen]: and the token of each row.
  Tensor ends;     // int64 [experts]: where each expert's rows end.
};

// `logits` is fp32 [tokens, experts]. `choice_bias`, if defined, sways the choice but not the
// weights.
Route route(const Tensor& logits, const Tensor& choice_bias, const Routing& routing);
// The gradient of the logits, in `type`. `scores_gradient` may be undefined.
Tensor route_backward(const Tensor& logits, const Routing& routing, const Route& taken,
                      const Tensor& weights_gradient, const Tensor& scores_gradient,
                      at::ScalarType type);

// For each token, the weighted sum of its copies' `rows`.
Tensor combine(const Tensor& rows, const Route& taken);
struct CombineGradients {
  Tensor rows;
  Tensor weights;
};
CombineGradients combine_backward(const Tensor& rows, const Route& taken, const Tensor& gradient);

// `matmul` of each expert's rows with its own matrix: `right` is [experts, inputs, outputs], for
// the experts from `first` on. The rows of any others are left alone.
void grouped_matmul(const Tensor& output, const Tensor& left, const Tensor& right,
                    const Route& taken, Blend blend = {}, std::int64_t first = 0);
// Adds each expert's by_outputᵀ · by_input to its matrix in `sums`: fp32 [experts, outputs,
// inputs].
void add_grouped_outer(const Tensor& sums, const Tensor& by_output, const Tensor& by_input,
                       const Route& taken);

}  // namespace ftune::ops
