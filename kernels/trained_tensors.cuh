#pragma once

#include "kernels/device.cuh"
#include "kernels/trained_tensors.hpp"

namespace ftune::kernels {

inline constexpr int kChunkThreads = 256;

__device__ inline int64_t end_of(const Chunk& chunk, const TrainedTensor& tensor) {
  return min(chunk.first + kChunk, tensor.value.rows * tensor.value.columns);
}

// Calls `visit(index)` for this thread's share of its thread block's chunk.
template <typename Visit>
__device__ void for_own_elements(const Chunk& chunk, const TrainedTensor& tensor, Visit visit) {
  const int64_t end = end_of(chunk, tensor);
#pragma unroll 4
  for (int64_t index = chunk.first + threadIdx.x; index < end; index += kChunkThreads) visit(index);
}

}  // namespace ftune::kernels
