// The 16 rows of a product that a warp holds. mma.sync and wgmma lay their sums out alike.
#pragma once

#include <type_traits>

#include "kernels/device.cuh"

namespace ftune::kernels {

// Neighbouring rows of a matrix. Where a tile has room for more than `count`, the rest of it is
// read as zeros and is not written.
struct Rows {
  int first;
  int count;

  __device__ Rows after(int skipped) const { return {first + skipped, count - skipped}; }
};

inline constexpr int kStripRows = 16;
inline constexpr int kQuad = 4;  // The lanes that share a row.

__device__ inline int lane_index() { return threadIdx.x % kWarp; }

// A lane has parts of two rows, one in each half of the strip.
__device__ inline int strip_row(int half) { return lane_index() / kQuad + half * 8; }
constexpr int half_of(int i) { return i / 2 % 2; }

// Its value i lies this many columns after its first.
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int first_column() { return lane_index() % kQuad * 2; }

// fp32 [16, kColumns], spread over a warp.
template <int kColumns>
struct Strip {
  static constexpr int kCount = kStripRows * kColumns / kWarp;
  float values[kCount];

  // Replaces each value with `function(value, i)`.
  template <typename Function>
  __device__ void update(Function function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = function(values[i], i);
  }
};

// A number for each of a lane's two rows.
struct ByRow {
  float halves[2];

  __device__ float operator()(int i) const { return halves[half_of(i)]; }
};

// A number for each column, in shared memory.
struct ByColumn {
  const float* columns;

  __device__ float operator()(int i) const {
    const float2 pair = *reinterpret_cast<const float2*>(columns + first_column() + i / 4 * 8);
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

// A strip rounded to 16 bits. Each four words are the left operand for 16 of its columns.
template <int kColumns>
struct Operand {
  std::uint32_t words[Strip<kColumns>::kCount / 2];
};

template <typename T, int kColumns>
__device__ Operand<kColumns> round_to(const Strip<kColumns>& strip) {
  Operand<kColumns> operand;
#pragma unroll
  for (int i = 0; i < strip.kCount; i += 2) {
    const float2 pair{strip.values[i], strip.values[i + 1]};
    if constexpr (std::is_same_v<T, __half>) {
      reinterpret_cast<__half2&>(operand.words[i / 2]) = __float22half2_rn(pair);
    } else {
      reinterpret_cast<__nv_bfloat162&>(operand.words[i / 2]) = __float22bfloat162_rn(pair);
    }
  }
  return operand;
}

__device__ inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

template <int kColumns>
__device__ void multiply(Strip<kColumns>& strip, const ByRow& factors) {
  strip.update([&](float value, int i) { return value * factors(i); });
}

// Writes `strip` to `rows` of `matrix`, `width` columns from `column` on. A quad trades words so
// that each of its lanes has 16 bytes in a row to write.
template <typename T, int kColumns>
__device__ void store_strip(const Matrix& matrix, Rows rows, int column, int width,
                            const Strip<kColumns>& strip) {
  const Operand<kColumns> rounded = round_to<T>(strip);
  const int place = lane_index() % kQuad;
  const auto trade = [&](std::uint32_t& low, std::uint32_t& high, int distance) {
    const bool upper = (place & distance) != 0;
    const std::uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    T* const row = element<T>(matrix, rows.first + strip_row(half), column + place * kPack);
#pragma unroll
    for (int offset = 0; offset < kColumns; offset += kQuad * kPack) {
      const std::uint32_t* const words = rounded.words + offset / 4 + half;
      uint4 pack{words[0], words[2], words[4], words[6]};
      trade(pack.x, pack.y, 1);
      trade(pack.z, pack.w, 1);
      trade(pack.x, pack.z, 2);
      trade(pack.y, pack.w, 2);
      if (strip_row(half) < rows.count && offset + place * kPack < width) {
        *reinterpret_cast<uint4*>(row + offset) = pack;
      }
    }
  }
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace ftune::kernels
