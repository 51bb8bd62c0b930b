// A chunk's matrices in shared memory, and their products with strips that a warp holds.
#pragma once

#include "kernels/delta_net/layout.cuh"
#include "kernels/recurrent/pass.cuh"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels::scan::delta {

inline constexpr int kStrips = kChunk / kStripRows;
inline constexpr int kWarpGroup = kStrips * kWarp;  // Threads that hold 64 rows between them.
inline constexpr int kHalves = kHead / kChunk;      // A value head is taken 64 columns at a time.

template <typename CardType, typename Element>
struct Setting {
  using Card = CardType;
  using T = Element;
  using Square = SharedTile<Card, T, kChunk, kChunk>;
  using Wide = SharedTile<Card, T, kChunk, kHead>;
};

template <template <typename> typename PassOf, typename Job>
void start_pass(const Job& job, int capability, dim3 blocks, Stream stream) {
  if (job.input.type == Type::bf16) {
    start_as<PassOf, Setting<Ampere, __nv_bfloat16>>(job, blocks, stream);
  } else if (capability >= Ampere::kCapability) {
    start_as<PassOf, Setting<Ampere, __half>>(job, blocks, stream);
  } else {
    start_as<PassOf, Setting<Turing, __half>>(job, blocks, stream);
  }
}

// Later cards don't have wgmma, even when they are asked to act as Hopper.
inline bool is_hopper(int capability) {
  return capability == 90 && card_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

__device__ inline Rows keys_of(const Chunk& chunk) { return {chunk.first, chunk.count()}; }

// The first of the 16 rows that this warp holds.
__device__ inline int own_strip() { return threadIdx.x % kWarpGroup / kWarp * kStripRows; }

// Waits until the whole thread block's copies have arrived.
template <typename S>
__device__ void await_tiles() {
  S::Card::await_copies();
  __syncthreads();
}

// A chunk's first kCount gates, and zeros after its last token.
template <int kCount>
struct alignas(16) Gates {
  float values[kCount][kChunk];

  template <typename S, int kThreads>
  __device__ void fetch(const DeltaNet& job, const Chunk& chunk, int head) {
    for (int i = threadIdx.x % kThreads; i < kCount * kChunk; i += kThreads) {
      const int token = i % kChunk;
      S::Card::copy(&values[i / kChunk][token], gate_at(job, i / kChunk, head, chunk.first + token),
                    token < chunk.count());
    }
  }

  __device__ ByColumn by_column(Gate gate) const { return {values[gate]}; }
  __device__ ByRow by_row(Gate gate) const {
    return {values[gate][own_strip() + strip_row(0)], values[gate][own_strip() + strip_row(1)]};
  }
  __device__ float whole_decay(const Chunk& chunk) const {
    return values[kFromStart][chunk.count() - 1];
  }

  // Multiplies this warp's rows of a matrix of token pairs by D, and keeps the pairs whose row is
  // at least `distance` after their column.
  __device__ void decay_pairs(Strip<kChunk>& pairs, int distance) const {
    const ByRow later = by_row(kGamma);
    const ByColumn earlier = by_column(kGamma);
    pairs.update([&](float value, int i) {
      const int apart = own_strip() + strip_row(half_of(i)) - first_column() - column_of(i);
      const float decayed = value * exponential(fminf(later(i) - earlier(i), 0));
      return apart >= distance ? decayed : 0;
    });
  }
};

template <typename T, int kColumns>
__device__ Strip<kColumns> widen(const Operand<kColumns>& operand) {
  Strip<kColumns> strip;
#pragma unroll
  for (int i = 0; i < strip.kCount; ++i)
    strip.values[i] = element_of<T>(operand.words[i / 2], i % 2);
  return strip;
}

template <int kColumns, typename Read>
__device__ Operand<kColumns> gather(Read read) {
  Operand<kColumns> operand;
#pragma unroll
  for (int k = 0; k < kColumns; k += 16) {
    const Operand<16> block = read(k);
#pragma unroll
    for (int i = 0; i < 4; ++i) operand.words[k / 4 + i] = block.words[i];
  }
  return operand;
}

// This warp's 16 rows of a tile, from column `first` on.
template <int kColumns, typename Tile>
__device__ Operand<kColumns> own_rows(const Tile& tile, int first = 0) {
  const int lane = lane_index();
  return gather<kColumns>([&](int k) {
    return tile.template read<false>(own_strip(), first + k, lane % 16, lane / 16);
  });
}

// This warp's 16 rows of a tile's transpose.
template <typename Tile>
__device__ Operand<kChunk> own_columns(const Tile& tile) {
  const int lane = lane_index();
  return gather<kChunk>([&](int k) {
    return tile.template read<true>(k, own_strip(), lane % 8 + lane / 16 * 8, lane / 8 % 2);
  });
}

// How a tile enters a product. A lower triangular one's blocks of zeros are passed over.
enum class As { plain, transposed, lower, lower_transposed };

// sums += left · tile
template <typename S, As kAs, int kOuter, int kInner, typename Tile>
__device__ void add_product(Strip<kOuter>& sums, const Operand<kInner>& left, const Tile& tile) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < kInner; k += 16) {
#pragma unroll
    for (int n = 0; n < kOuter; n += 16) {
      if ((kAs == As::lower && n > k) || (kAs == As::lower_transposed && k > n)) continue;
      const Operand<16> right =
          kAs == As::plain || kAs == As::lower
              ? tile.template read<true>(k, n, lane % 16, lane / 16)
              : tile.template read<false>(n, k, lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        S::Card::template multiply_add<typename S::T>(sums.values + n / 2 + 4 * half,
                                                      left.words + k / 4, right.words + 2 * half);
      }
    }
  }
}

template <typename S, As kAs, int kInner, typename Tile>
__device__ Strip<kChunk> product(const Operand<kInner>& left, const Tile& tile) {
  Strip<kChunk> sums{};
  add_product<S, kAs>(sums, left, tile);
  return sums;
}

// `factors` is ByRow or ByColumn.
template <int kColumns, typename Factors>
__device__ Strip<kColumns> scaled(Strip<kColumns> strip, const Factors& factors) {
  strip.update([&](float value, int i) { return value * factors(i); });
  return strip;
}

// The sums of the lanes up to this one.
__device__ inline float running_sum(float value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

}  // namespace ftune::kernels::scan::delta
