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

// output = scale · Σ left · right, over one term or two.
struct GroupedMatmul {
  struct Term {
    Matrix left;   // [rows, inner]; without columns, the term is left out.
    Matrix right;  // Each run's, one below the other.
  };

  Runs runs;
  Term terms[2];
  bool transposed;  // Whether a run's right factors are stored as [columns, inner].
  float scale;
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

}  // namespace ftune::kernels
