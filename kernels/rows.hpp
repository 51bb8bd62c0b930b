#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// Row i of `listed` belongs with row indices[i] of `table`.
struct IndexedRows {
  Matrix table;
  const std::int64_t* indices;
  Matrix listed;
  float scale;
};

// listed[i] = scale · table[indices[i]]
void gather_rows(const IndexedRows& job, Stream stream);

// table[indices[i]] += scale · listed[i]. The table has the type of `listed`, or fp32.
void add_rows(const IndexedRows& job, Stream stream);

// to = from, whatever their strides.
struct Copy {
  Matrix from;
  Matrix to;
};
void copy_rows(const Copy& job, Stream stream);

// to = fromᵀ, in 16 bits.
void transpose(const Copy& job, Stream stream);

// output = (first + second) · *factor. `second` and `factor` are optional.
struct ScaledSum {
  Matrix first;
  Matrix second;
  const float* factor;
  Matrix output;
};
void scaled_sum(const ScaledSum& job, Stream stream);

}  // namespace ftune::kernels
