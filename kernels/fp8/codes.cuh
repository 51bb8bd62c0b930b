// Rounding a row to E4M3, for kernels in which a thread block makes a whole row.
//
// A row's scale brings its largest magnitude to the largest code. All arithmetic starts from the
// row as it is stored, so the codes are the same whichever kernel writes them.
#pragma once

#include <algorithm>

#include <cuda_fp8.h>

#include "kernels/device.cuh"
#include "kernels/fp8.hpp"

namespace ftune::kernels {

// The threads of a thread block that goes along a row, each taking a few packs.
inline constexpr int kMostRowThreads = 512;
inline int row_threads(int64_t width) {
  return static_cast<int>(
      std::min<int64_t>(kMostRowThreads, divide_up(width, int64_t{2} * kPack * kWarp) * kWarp));
}

// Calls `visit(column)` for each of this thread's packs.
template <typename Visit>
__device__ void along_row(int64_t width, Visit visit) {
  for (int column = kPack * threadIdx.x; column < width; column += kPack * blockDim.x)
    visit(column);
}

// Every thread shows it its part of a row, then all call `settle`, and then each `write`s any part.
template <typename T>
class RowQuantizer {
 public:
  __device__ RowQuantizer(const Fp8& into, int64_t row) : into_(into), row_(row) {}

  // As integers, magnitudes keep their order, and NaN is the largest.
  __device__ void see(const Pack& pack) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) largest_ = max(largest_, __float_as_uint(pack[i]) & ~kSign);
  }

  __device__ void settle() {
    largest_ = block_reduce(largest_, 0U, [](unsigned a, unsigned b) { return max(a, b); });
    const auto stored = static_cast<float>(static_cast<T>(__uint_as_float(largest_)));
    const float scale = isfinite(stored) ? fmaxf(stored, kLeastLargest) * (1 / kLargestCode) : NAN;
    if (threadIdx.x == 0) into_.scales[row_] = scale;
    inverse_ = 1 / scale;
  }

  // `pack` is already rounded to T.
  __device__ void write(int64_t column, const Pack& pack) const {
    const auto four = [&](int i) {
      return __nv_fp8x4_e4m3(float4{pack[i] * inverse_, pack[i + 1] * inverse_,
                                    pack[i + 2] * inverse_, pack[i + 3] * inverse_})
          .__x;
    };
    *reinterpret_cast<uint2*>(into_.codes + row_ * into_.stride + column) = {four(0), four(4)};
  }

  __device__ void settle_and_write(const Matrix& source, int64_t row) {
    settle();
    along_row(into_.columns, [&](int column) { write(column, load<T>(source, row, column)); });
  }

 private:
  static constexpr unsigned kSign = 1U << 31;

  const Fp8& into_;
  int64_t row_;
  unsigned largest_ = 0;
  float inverse_ = 0;
};

// Codes 0 and 2 of `word`, or 1 and 3, as two fp16 numbers that are 256 times too small. That takes
// only moving bits, on any card. It loses NaN, which the scale keeps.
inline constexpr float kWidening = 256;
__device__ inline std::uint32_t widen(std::uint32_t word, bool odd) {
  const std::uint32_t high = odd ? word : word << 8;
  return (high & 0x80008000) | (high & 0x7f007f00) >> 1;
}

}  // namespace ftune::kernels
