// What the kernels share: packed loads and stores, sums in a fixed order, and launch checks.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/matrix.hpp"

namespace ftune::kernels {

using std::int64_t;

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

// Of the card that this pass of the compiler is for.
#ifdef __CUDA_ARCH__
inline constexpr int kCompiledCapability = __CUDA_ARCH__ / 10;
#else
inline constexpr int kCompiledCapability = 0;
#endif

constexpr int64_t divide_up(int64_t amount, int64_t unit) { return (amount + unit - 1) / unit; }

// kPack elements in registers. All arithmetic is fp32, whatever the type in memory.
struct Pack {
  float values[kPack];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <typename T>
struct alignas(16) StoredPack {
  T values[kPack];
};

template <typename T>
__device__ T* element(const Matrix& matrix, int64_t row, int64_t column) {
  return static_cast<T*>(matrix.data) + row * matrix.stride + column;
}

// The left or the right half of a matrix in 16 bits.
inline Matrix side_of(Matrix matrix, int half) {
  matrix.columns /= 2;
  matrix.data = static_cast<std::uint16_t*>(matrix.data) + half * matrix.columns;
  return matrix;
}

// Through uint4, because the compiler splits a copy of bf16 elements into narrow accesses.
template <typename T>
__device__ void copy_pack(void* to, const void* from) {
#pragma unroll
  for (unsigned i = 0; i < sizeof(StoredPack<T>) / sizeof(uint4); ++i) {
    static_cast<uint4*>(to)[i] = static_cast<const uint4*>(from)[i];
  }
}

// A pack on its way from memory. Nothing waits for it until its values are asked for.
template <typename T>
class Fetched {
 public:
  Fetched() = default;
  __device__ Fetched(const Matrix& matrix, int64_t row, int64_t column) {
    copy_pack<T>(words_, element<T>(matrix, row, column));
  }

  __device__ Pack values() const {
    StoredPack<T> stored;
    copy_pack<T>(&stored, words_);
    Pack pack;
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack[i] = static_cast<float>(stored.values[i]);
    return pack;
  }

 private:
  uint4 words_[sizeof(StoredPack<T>) / sizeof(uint4)]{};
};

template <typename T>
__device__ Pack load(const Matrix& matrix, int64_t row, int64_t column) {
  return Fetched<T>(matrix, row, column).values();
}

template <typename T>
__device__ void store(const Matrix& matrix, int64_t row, int64_t column, const Pack& pack) {
  StoredPack<T> stored;
#pragma unroll
  for (int i = 0; i < kPack; ++i) stored.values[i] = static_cast<T>(pack[i]);
  copy_pack<T>(element<T>(matrix, row, column), &stored);
}

// The pack whose element i is `function(i)`.
template <typename Function>
__device__ Pack make_pack(Function function) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack[i] = function(i);
  return pack;
}

__device__ inline float dot(const Pack& left, const Pack& right) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += left[i] * right[i];
  return sum;
}

// Gives each lane the sum over its group of `lanes` neighbours, a power of two.
template <typename Number>
__device__ Number lane_sum(Number value, int lanes = kWarp) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Gives each thread the combination of all values in its thread block, which is whole warps.
template <typename Number, typename Combine>
__device__ Number block_reduce(Number value, Number identity, Combine combine) {
  __shared__ Number by_warp[kWarp];
  const auto across_warp = [&](Number own) {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      own = combine(own, __shfl_xor_sync(kAllLanes, own, distance));
    }
    return own;
  };
  const unsigned lane = threadIdx.x % kWarp;
  value = across_warp(value);
  __syncthreads();  // An earlier reduction may still be reading.
  if (lane == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return across_warp(lane < blockDim.x / kWarp ? by_warp[lane] : identity);
}

template <typename Number>
__device__ Number block_sum(Number value) {
  return block_reduce(value, Number{0}, [](Number a, Number b) { return a + b; });
}

// For a kernel between two matrix products. The first leaves its last rows in the L2 cache, and the
// second starts with its first rows, so the kernel goes through them backwards.
__device__ inline int64_t block_from_end() { return gridDim.x - 1 - blockIdx.x; }

inline int card_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

inline void check_launch(const char* name) {
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    throw std::runtime_error(std::string(name) + ": " + cudaGetErrorString(status));
  }
}

// Calls `start<T>()`, which starts a kernel, with the C++ type for `type`.
template <typename Start>
void launch(const char* name, Type type, Start start) {
  if (type == Type::bf16) {
    start.template operator()<__nv_bfloat16>();
  } else if (type == Type::fp16) {
    start.template operator()<__half>();
  } else {
    start.template operator()<float>();
  }
  check_launch(name);
}

// Calls `start<Wide, T>()`, for the two types of a kernel that meets the residual stream. They are
// the same, or fp32 and fp16.
template <typename Start>
void launch(const char* name, Type wide, Type type, Start start) {
  if (wide == type)
    return launch(name, type, [&]<typename T> { start.template operator()<T, T>(); });
  if (wide != Type::fp32 || type != Type::fp16)
    throw std::logic_error(std::string(name) + ": mixed types");
  start.template operator()<float, __half>();
  check_launch(name);
}

}  // namespace ftune::kernels
