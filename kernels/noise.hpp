#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// Element (row, column) becomes bound · (2u − 1), for u = random_unit(key, row · columns + column).
void fill_uniform(const Matrix& output, std::uint64_t key, float bound, Stream stream);

// Element (row, column) gains bounds[row] · (2u − 1), for
// u = random_unit(random_bits(key, row_keys[row]), column).
struct AddNoise {
  Matrix rows;
  const std::int64_t* row_keys;
  std::uint64_t key;
  const float* bounds;
};
void add_noise(const AddNoise& job, Stream stream);

}  // namespace ftune::kernels
