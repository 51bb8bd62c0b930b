// Grouped GEMM: each run of rows has a matrix of its own. `ends` is int64, and says where each
// run ends. A run may be empty.
#pragma once

#include <cstdint>

#include "tensor/tensor.hpp"

namespace ftune::ops {

struct GroupedTerm {
  Tensor left;   // [rows, inner]
  Tensor right;  // [runs, inner, columns]: contiguous, or its matrices' transposes are.
};

struct GroupedProduct {
  GroupedTerm term;
  GroupedTerm added;  // Optional, and stored as the other is.
  double scale = 1;
  std::int64_t first = 0;  // The run of the first matrix.
  Tensor biases;           // Optional: [runs, columns], added before the scale.
};
// The rows of runs that have no matrix are left alone.
void grouped_matmul(const Tensor& output, const Tensor& ends, const GroupedProduct& product);

// Adds each run's by_outputᵀ · by_input to its matrix in `sums`: fp32 [runs, outputs, inputs], with
// any strides. Columns of the factors beyond those are ignored.
void add_grouped_outer(const Tensor& sums, const Tensor& ends, const Tensor& by_output,
                       const Tensor& by_input);

// Adds the sum of each run's `rows` to its row of `sums`: fp32 [runs, columns].
void add_run_sums(const Tensor& sums, const Tensor& ends, const Tensor& rows);

// Adds each row's dot product with its run's row of `biases` to `dots`: fp32 [rows, 1].
void add_run_dots(const Tensor& dots, const Tensor& ends, const Tensor& rows, const Tensor& biases);

// Whether rows like these have kernels. The references wait for the device, to read `ends`.
bool has_grouped_kernels(const at::TensorOptions& options, std::int64_t width);

}  // namespace ftune::ops
