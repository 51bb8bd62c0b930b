// Grouped GEMM: each run of rows has a matrix of its own, in bf16 or fp16. Only the device
// knows where the runs end. kernels/grouped/ has the kernels.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// Those from `first` on, of the runs that end at `ends`.
struct Runs {
  const std::int64_t* ends;
  int first;
  int count;
};

// output = scale · (Σ left · right + bias), over one term or two.
struct GroupedMatmul {
  struct Term {
    Matrix left;   // [rows, inner]; without columns, the term is left out.
    Matrix right;  // Each run's, one below the other.
  };

  Runs runs;
  Term terms[2];
  bool transposed;  // Whether a run's right factors are stored as [columns, inner].
  float scale;
  Matrix biases;  // Optional: a row for each run.
  Matrix output;
};
// `capability` is as for attention.
void grouped_matmul(const GroupedMatmul& job, int capability, Stream stream);

// Adds each run's leftᵀ · right to its matrix of sums. It is fastest if `right` is the narrower.
// The factors may end within a pack, all of which is read.
struct GroupedOuter {
  Runs runs;
  Matrix left;
  Matrix right;
  float* sums;
  std::int64_t strides[3];  // Of the sums: by run, by column of `left`, and by column of `right`.
};
void add_grouped_outer(const GroupedOuter& job, int capability, Stream stream);

// Adds the sum of each run's `rows` to its row of `sums`, which is in fp32. Any type and width do.
void add_run_sums(const Runs& runs, const Matrix& rows, const Matrix& sums, Stream stream);

// Adds each row's dot product with its run's row of `biases` to `dots`.
struct RunDots {
  Runs runs;
  Matrix rows;
  Matrix biases;
  float* dots;
};
void add_run_dots(const RunDots& job, Stream stream);

}  // namespace ftune::kernels
