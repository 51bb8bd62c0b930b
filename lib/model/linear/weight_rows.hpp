#pragma once

#include <optional>

#include "ops/four_bit.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// The rows of a fused weight matrix that one module owns: in four bits, or else dense.
struct WeightRows {
  Tile outputs;
  std::optional<ops::FourBit> packed;
  Tensor dense;

  void unpack_into(const Tensor& rows) const {
    if (packed) {
      ops::dequantize(*packed, rows);
    } else {
      rows.copy_(dense);
    }
  }
};

}  // namespace ftune
