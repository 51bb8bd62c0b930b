#pragma once

#include "kernels/rounding.cuh"
#include "kernels/store_whole.cuh"
#include "kernels/trained_tensors.hpp"

namespace ftune::kernels {

inline constexpr int kChunkThreads = 256;

// A thread's pack of a tensor. It moves in one piece where it can, since only wide accesses fill
// the bus to the host. Elements beyond the tensor's end read as zero bits, and aren't written.
struct OwnPack {
  // `gap` is how many elements lie between the end of one row and the start of the next.
  template <typename E>
  __device__ StoredPack<E> read(const void* data, int64_t gap = 0) const {
    const auto* all = static_cast<const E*>(data);
    __builtin_assume(__isGlobal(all));
    StoredPack<E> pack{};
    if (is_whole) {
      load_whole(pack, all + place(0, gap));
      return pack;
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) pack.values[i] = all[place(i, gap)];
    }
    return pack;
  }

  template <typename E>
  __device__ void write(void* data, const StoredPack<E>& pack, int64_t gap = 0) const {
    auto* all = static_cast<E*>(data);
    __builtin_assume(__isGlobal(all));
    if (is_whole) return store_whole(all + place(0, gap), pack);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) all[place(i, gap)] = pack.values[i];
    }
  }

  __device__ int64_t place(int i, int64_t gap) const {
    return gap == 0 ? first + i : first + i + row_of(first + i, columns) * gap;
  }

  // Not inlined, as a division is long and this one is rare.
  __device__ __noinline__ static int64_t row_of(int64_t index, int64_t columns) {
    return index / columns;
  }

  template <typename E>
  __device__ static void load_whole(StoredPack<E>& to, const E* from) {
    if constexpr (sizeof(E) == 1) {
      *reinterpret_cast<uint2*>(&to) = *reinterpret_cast<const uint2*>(from);
    } else {
      copy_pack<E>(&to, from);
    }
  }

  int64_t first;
  int64_t columns;
  int count;
  bool is_whole;
};

// Calls `visit(pack)` for this thread's share of its thread block's chunk. A warp's lanes make the
// same number of calls, each time on neighbouring packs.
template <typename Visit>
__device__ void for_own_packs(const Chunk& chunk, const TrainedTensor& tensor, Visit visit) {
  const int64_t end = min(chunk.first + kChunk, tensor.value.rows * tensor.value.columns);
  const int64_t in_warp = threadIdx.x % kWarp * kPack;
#pragma unroll 1
  for (int64_t first = chunk.first + threadIdx.x * kPack; first - in_warp < end;
       first += kChunkThreads * kPack) {
    const auto count = static_cast<int>(min(end - first, int64_t{kPack}));
    visit(OwnPack{first, tensor.value.columns, count, tensor.is_packed && count == kPack});
  }
}

// Of fp32, or of bf16 as its bits.
__device__ inline Pack widened(const StoredPack<float>& stored) {
  return make_pack([&](int i) { return stored.values[i]; });
}
__device__ inline Pack widened(const StoredPack<std::uint16_t>& stored) {
  return make_pack([&](int i) { return widen(stored.values[i]); });
}

}  // namespace ftune::kernels
