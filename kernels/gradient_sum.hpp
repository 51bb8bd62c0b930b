// All pointers are to memory that the device can reach.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// Adds row i of `terms` (fp32) to row `first_row` + i of `sums` (contiguous bf16), and rounds
// stochastically. With `indices`, it goes to row indices[i] instead, but only if firsts[i] is i.
struct AddRounded {
  Matrix sums;
  Matrix terms;
  const std::int64_t* key;  // The count of earlier additions. If it is 0, so are the sums.
  std::int64_t first_row;
  const std::int64_t* indices;
  const std::int64_t* firsts;
};
void add_rounded(const AddRounded& job, Stream stream);

// firsts[i] is the least j for which indices[j] is indices[i].
void first_occurrences(const std::int64_t* indices, std::int64_t count, std::int64_t* firsts,
                       Stream stream);

}  // namespace ftune::kernels
