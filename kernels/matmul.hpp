#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

struct Factor {
  Matrix stored;
  bool transposed;
};

// output = scale · left · right + keep · output. The factors share a type; the output has that
// type or fp32. With `keep` 0 the output is not read.
struct Matmul {
  Factor left;
  Factor right;
  float scale;
  float keep;
  Matrix output;
};
void matmul(const Matmul& job, Stream stream);

// output = left · right + bias + addend. All are of one type, and their rows start on 16 bytes.
// Unless `left` is transposed, a row gets the same bits however many others there are.
struct BiasedMatmul {
  Factor left;
  Factor right;
  Matrix bias;    // Optional: [1, columns]
  Matrix addend;  // Optional. It may be the output.
  Matrix output;
  bool gelu = false;  // Whether the sum then goes through tanh-GELU.
};
void biased_matmul(const BiasedMatmul& job, Stream stream);

}  // namespace ftune::kernels
