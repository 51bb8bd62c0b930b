#pragma once

#include "ops/matmul.hpp"
#include "support/random.hpp"
#include "tensor/tensor.hpp"

namespace ftune::kernels {
struct Mask;
}  // namespace ftune::kernels

namespace ftune::ops {

// Which elements of a matrix [tokens, width] are dropped. That follows from `key`, a row's own key
// and the column, so it is the same in every pass and on every device.
struct Dropout {
  double probability = 0;
  RandomKey key{0};
  Tensor row_keys;        // int64 [tokens]
  bool format_1 = false;  // The slower mask of runs that began in that checkpoint format.

  bool applies() const { return probability > 0; }
  // What the other elements are multiplied by, to keep the mean.
  double scale() const;
  Dropout rows(Tile tile) const { return {probability, key, tile.of(row_keys), format_1}; }
  kernels::Mask mask() const;
};

// output = blend.scale · input, with zeros for what is dropped, + blend.keep · output. It leaves
// `dropout.scale()` to a product before or after it.
void drop(const Tensor& output, const Tensor& input, const Dropout& dropout, Blend blend = {});

}  // namespace ftune::ops
