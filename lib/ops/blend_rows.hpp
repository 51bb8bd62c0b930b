// A vision tower's learned positions, each of which is a weighted sum of a few rows of a table.
#pragma once

#include "tensor/tensor.hpp"

namespace ftune::ops {

// Both are contiguous, and [terms, rows].
struct RowBlend {
  Tensor indices;  // int64
  Tensor weights;  // fp32
};

// Row i of the result is input[i] + Σ_t weights[t, i] · table[indices[t, i]], rounded once.
Tensor blend_rows(const Tensor& input, const Tensor& table, const RowBlend& blend);

// Adds to the table's gradient, which is in fp32. The input's is `gradient` itself.
void blend_rows_backward(const Tensor& gradient, const RowBlend& blend,
                         const Tensor& table_gradient);

}  // namespace ftune::ops
