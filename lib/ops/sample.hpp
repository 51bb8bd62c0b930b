#pragma once

#include "kernels/sample.hpp"
#include "ops/loss.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// A row's sample depends on its key and its counter alone. Both are int64 [rows].
struct RandomStreams {
  Tensor keys;
  Tensor counters;
};

struct Sampled {
  Tensor ids;                // int64 [rows]
  Tensor log_probabilities;  // fp32 [rows]: at the temperature (1 for 0), before the filters.
};

// Samples a token for each row of `products`, [rows, vocabulary], which `layer` scales and caps
// into logits. A row with a NaN, or whose highest logit is infinite, gets id 0 and a NaN.
void sample(const Tensor& products, const OutputLayer& layer, const kernels::Filters& filters,
            const RandomStreams& streams, const Sampled& sampled);

}  // namespace ftune::ops
