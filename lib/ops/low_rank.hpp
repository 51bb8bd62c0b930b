// A LoRA adapter's products with activations or their gradients. They cost what reading those
// costs, so they share trips through memory: with each other, with dropout, and with the gate.
#pragma once

#include <span>

#include "ops/dropout.hpp"
#include "ops/gate.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// product = scale · wide · factor, with zeros in any columns past the rank.
struct LowRankProduct {
  Tensor factor;   // [width, rank]; it may be a transposed view.
  Tensor product;  // [tokens, rank or more]
  double scale = 1;
  Tensor copy;  // Optional: the product again, or its first columns.
};

// gradient += scale · wideᵀ · partner
struct LowRankGradient {
  Tensor partner;   // [tokens, rank]
  Tensor gradient;  // fp32 [width, rank]; it may be a transposed view.
  double scale = 1;
};

// Either half may be left undefined. With only one, it may see `wide` through dropout.
struct LowRank {
  Tensor wide;  // [tokens, width]
  LowRankProduct across;
  LowRankGradient down;
  Dropout dropout;
};

// All have the same tokens and the same halves.
void low_rank(std::span<const LowRank> adapters);

// The backward pass of such products, for the gradient of their one wide matrix:
// wide_gradient += scale · Σ dropout(product_gradient · factorᵀ)
struct DroppedTerm {
  Tensor product_gradient;  // [tokens, rank]
  Tensor factor;            // [width, rank]
  Dropout dropout;
};
void add_dropped(const Tensor& wide_gradient, std::span<const DroppedTerm> terms, double scale);

// `gate` into `output.wide`, and then its product.
void gate_low_rank(Activation activation, const Tensor& gate_up, const LowRank& output);

// `gate_backward` in place: the first half of `gradient` comes with the output's gradient. It is
// the wide matrix of `adapters`, which are one for each half or one for all of it. Then their
// products and gradients, and the gradient of `output`, whose wide matrix is the gate's output.
// That may overwrite `gate_up`.
void gate_low_rank_backward(Activation activation, const Tensor& gate_up, const Tensor& gradient,
                            std::span<const LowRank> adapters, LowRank output);

}  // namespace ftune::ops
