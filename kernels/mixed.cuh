// For kernels that meet a residual stream in fp32 among weights in fp16: each of their matrices
// says which of the two types it has. Where `Wide` is `T`, nothing is left to ask.
#pragma once

#include <type_traits>

#include "kernels/device.cuh"

namespace ftune::kernels {

template <typename Wide, typename T>
__device__ Pack load_either(const Matrix& matrix, int64_t row, int64_t column) {
  if (std::is_same_v<Wide, T> || matrix.type != Type::fp32) return load<T>(matrix, row, column);
  return load<Wide>(matrix, row, column);
}

template <typename Wide, typename T>
__device__ void store_either(const Matrix& matrix, int64_t row, int64_t column, const Pack& pack) {
  if (std::is_same_v<Wide, T> || matrix.type != Type::fp32) {
    store<T>(matrix, row, column, pack);
  } else {
    store<Wide>(matrix, row, column, pack);
  }
}

}  // namespace ftune::kernels
