// In some loops the compiler splits `store` into four narrow stores, at up to half the speed.
#pragma once

#include "kernels/device.cuh"

namespace ftune::kernels {

// Like `store`, but only to global memory, and always 16 bytes at a time.
template <typename T>
__device__ void store_whole(const Matrix& matrix, int64_t row, int64_t column, const Pack& pack) {
  uint4 words[sizeof(StoredPack<T>) / sizeof(uint4)];
  store<T>({.data = words}, 0, 0, pack);
  auto* to = reinterpret_cast<uint4*>(element<T>(matrix, row, column));
#pragma unroll
  for (const uint4& four : words) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to++), "r"(four.x), "r"(four.y),
                 "r"(four.z), "r"(four.w)
                 : "memory");
  }
}

}  // namespace ftune::kernels
