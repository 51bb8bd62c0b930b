#pragma once

#include <functional>
#include <string_view>

#include "tensor/batch.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// What a block remembers of earlier tokens while generating.
struct Cache {
  Tensor keys;
  Tensor values;
};

// Is shown what each operation of a block gives, in either direction.
using Watch = std::function<void(std::string_view operation, const Tensor& result)>;

// One trip of a batch, or of some of its rows, through a block.
struct Pass {
  const Batch& batch;
  Tile tile{0, batch.tokens()};
  bool training = false;   // Whether dropout applies.
  bool keeps_all = false;  // Whether to save what the backward pass could compute again.
  std::int64_t tile_rows = batch.tokens();  // For blocks that can take a few rows at a time.
  Cache* cache = nullptr;                   // When generating.
  Watch watch;

  Pass on(Tile rows) const {
    Pass part = *this;
    part.tile = rows;
    return part;
  }

  void show(std::string_view operation, const Tensor& result) const {
    if (watch) watch(operation, result);
  }
};

}  // namespace ftune
