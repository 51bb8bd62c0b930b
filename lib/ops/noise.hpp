// Random tensors that are the same on every device.
#pragma once

#include "support/random.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// Fills a matrix with uniform samples from [−bound, bound).
void fill_uniform(const Tensor& output, RandomKey key, double bound);

// Adds to each row of `rows`, [tokens, width], uniform samples from within ± its bound. `bounds` is
// fp32 [tokens].
void add_noise(const Tensor& rows, const Tensor& row_keys, const Tensor& bounds);

// Zeroes a share of `input`, [tokens, width], and scales the rest up to keep its mean. The same
// keys drop the same elements, so this is also its own backward pass.
Tensor dropout(const Tensor& input, const Tensor& row_keys, RandomKey key, double probability);

}  // namespace ftune::ops
