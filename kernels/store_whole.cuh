// In some loops the compiler splits `store` into narrow stores, at up to half the speed.
#pragma once

#include "kernels/device.cuh"

namespace ftune::kernels {

// Only to global memory, and always as much at a time as can be.
template <typename T>
__device__ void store_whole(T* to, const StoredPack<T>& pack) {
  if constexpr (sizeof(T) == 1) {
    const auto two = reinterpret_cast<const uint2&>(pack);
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(two.x), "r"(two.y) : "memory");
  } else {
    uint4 words[sizeof(pack) / sizeof(uint4)];
    copy_pack<T>(words, &pack);
    auto* next = reinterpret_cast<uint4*>(to);
#pragma unroll
    for (const uint4& four : words) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(next++), "r"(four.x),
                   "r"(four.y), "r"(four.z), "r"(four.w)
                   : "memory");
    }
  }
}

template <typename T>
__device__ void store_whole(const Matrix& matrix, int64_t row, int64_t column, const Pack& pack) {
  StoredPack<T> stored;
  store<T>({.data = &stored}, 0, 0, pack);
  store_whole(element<T>(matrix, row, column), stored);
}

}  // namespace ftune::kernels
