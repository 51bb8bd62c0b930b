// For kernels that meet a residual stream in fp32 among weights in fp16: each of their matrices
// says which of the two types it has. Where `Wide` is `T`, nothing is left to ask.
#pragma once

#include <type_traits>

#include "kernels/device.cuh"

namespace ftune::kernels {

template <typename Wide, typename T>
__device__ bool is_wide(const Matrix& matrix) {
  return !std::is_same_v<Wide, T> && matrix.type == Type::fp32;
}

template <typename Wide, typename T>
__device__ const void* element_of_either(const Matrix& matrix, int64_t row, int64_t column) {
  if (is_wide<Wide, T>(matrix)) return element<Wide>(matrix, row, column);
  return element<T>(matrix, row, column);
}

template <typename Wide, typename T>
__device__ Pack load_either(const Matrix& matrix, int64_t row, int64_t column) {
  return is_wide<Wide, T>(matrix) ? load<Wide>(matrix, row, column) : load<T>(matrix, row, column);
}

// Only with one type can it stay as it is stored.
template <typename Wide, typename T>
class LoadedEither {
 public:
  LoadedEither() = default;
  __device__ LoadedEither(const Matrix& matrix, int64_t row, int64_t column)
      : values_(load_either<Wide, T>(matrix, row, column)) {}

  __device__ Pack values() const { return values_; }

 private:
  Pack values_;
};
template <typename Wide, typename T>
using FetchedEither =
    std::conditional_t<std::is_same_v<Wide, T>, Fetched<T>, LoadedEither<Wide, T>>;

template <typename Wide, typename T>
__device__ void store_either(const Matrix& matrix, int64_t row, int64_t column, const Pack& pack) {
  if (is_wide<Wide, T>(matrix)) {
    store<Wide>(matrix, row, column, pack);
  } else {
    store<T>(matrix, row, column, pack);
  }
}

}  // namespace ftune::kernels
