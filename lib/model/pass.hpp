#pragma once

#include "tensor/batch.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// What a block remembers of earlier tokens while generating.
struct Cache {
  Tensor keys;
  Tensor values;
};

// One trip of a batch through the model.
struct Pass {
  const Batch& batch;
  bool training = false;   // Whether dropout applies.
  Cache* cache = nullptr;  // The running block's own, when generating.
};

}  // namespace ftune
