// A LoRA adapter's products with activations or their gradients. They cost what reading those
// costs, so at low ranks they share one trip through memory, with each other and with the gate.
#pragma once

#include <span>

#include "ops/gate.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// product = scale · wide · factor, with zeros in any columns past the rank.
struct LowRankProduct {
  Tensor factor;   // [width, rank]; it may be a transposed view.
  Tensor product;  // [tokens, rank or more]
  double scale = 1;
};

// gradient += scale · wideᵀ · partner
struct LowRankGradient {
  Tensor partner;   // [tokens, rank]
  Tensor gradient;  // fp32 [width, rank]; it may be a transposed view.
  double scale = 1;
};

struct LowRank {
  Tensor wide;  // [tokens, width]
  LowRankProduct across;
  LowRankGradient down;
};

// All have the same tokens and rank.
void low_rank(std::span<const LowRank> adapters);

// `gate`, and then its output's product.
void gate_low_rank(Activation activation, const Tensor& gate_up, const Tensor& output,
                   const LowRankProduct& across);

// `gate_backward` in place: the first half of `gradient` comes with the output's gradient, and its
// halves are the wide matrices of `adapters`. Then their products, and `of_output` with the gate's
// output, which may overwrite `gate_up`.
void gate_low_rank_backward(Activation activation, const Tensor& gate_up, const Tensor& gradient,
                            std::span<const LowRank> adapters, const LowRankGradient& of_output);

}  // namespace ftune::ops
