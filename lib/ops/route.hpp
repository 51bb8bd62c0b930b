// MoE routing: each token goes through a few of many experts. Its copies become rows, sorted by
// expert, so that one grouped product (ops/grouped.hpp) serves them all.
#pragma once

#include "kernels/route.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

using kernels::Routing;

struct Route {
  Routing routing;
  Tensor scores;   // fp32 [tokens, experts]
  Tensor experts;  // int64 [tokens, chosen]
  Tensor weights;  // fp32 [tokens, chosen]
  Tensor rows;     // int64 [tokens, chosen]
  Tensor ends;     // int64 [experts]: where each expert's rows end.
};

// `logits` is fp32 [tokens, experts]. `choice_bias`, if defined, affects only the choice.
Route route(const Tensor& logits, const Tensor& choice_bias, const Routing& routing);
// The gradient of the logits, in `type`. `gate_gradients` is fp32 [rows, 1], the gradient of the
// logarithm of each row's weight. `scores_gradient` may be undefined.
Tensor route_backward(const Tensor& logits, const Route& taken, const Tensor& gate_gradients,
                      const Tensor& scores_gradient, at::ScalarType type);

// The same, with each weight times its expert's number in `scales`, [experts].
Route scaled_by_expert(Route taken, const Tensor& scales);

// Whether each copy is multiplied by its weight. Each of the next two is the other's backward pass.
enum class Weighted : bool { no, yes };
// [tokens, width] → [rows, width]
Tensor spread(const Tensor& by_token, const Route& taken, Weighted weighted);
// Writes `scale` times the sums. If `by_row` is in fp16, `by_token` may be in fp32.
void combine(const Tensor& by_row, const Route& taken, Weighted weighted, const Tensor& by_token,
             double scale = 1);

// Writes the dot product of each pair of rows to `dots`: fp32 [rows, 1].
void row_dots(const Tensor& left, const Tensor& right, const Tensor& dots);

}  // namespace ftune::ops
