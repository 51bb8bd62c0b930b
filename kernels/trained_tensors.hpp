// The tensors that an update works on, as the guard's and the optimizer's kernels both read them.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// All but `value` are contiguous and have value.rows · value.columns elements.
struct TrainedTensor {
  float* master;
  float* gradient;
  Matrix value;  // The copy that the model computes with. It may be the master itself.
  bool decays;
};

// The work of one thread block: up to kChunk elements of one tensor.
inline constexpr std::int64_t kChunk = 4096;
struct Chunk {
  std::int64_t tensor;
  std::int64_t first;
};

// Both tables are in device memory.
struct TrainedTensors {
  Type value_type;
  const TrainedTensor* tensors;
  const Chunk* chunks;
  std::int64_t chunk_count;
};

}  // namespace ftune::kernels
