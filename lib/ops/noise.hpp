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

}  // namespace ftune::ops
