// The tensors that an update works on, as the guard's and the optimizer's kernels both read them.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// All but `value` are contiguous, have value.rows · value.columns elements, and may lie in pinned
// host memory.
struct TrainedTensor {
  Matrix value;    // The copy that the model computes with. It may be the master itself.
  void* master;    // fp32, or the remainders of a split master: see kernels/rounding.hpp.
  void* gradient;  // fp32, or bf16 if it has a count of additions.
  std::int64_t* additions;
  bool is_split;
  bool is_packed;  // Whether all of them can be moved in whole packs.
  bool decays;
};

// The work of one thread block: up to kChunk elements of one tensor.
inline constexpr std::int64_t kChunk = 16384;
struct Chunk {
  std::int64_t tensor;
  std::int64_t first;
};

// Both tables are in device memory.
struct TrainedTensors {
  const TrainedTensor* tensors;
  const Chunk* chunks;
  std::int64_t chunk_count;
};

}  // namespace ftune::kernels
