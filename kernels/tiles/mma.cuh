// Tiles in shared memory, and their products by mma.sync, on each generation of card.
#pragma once

#include "kernels/tiles/strip.cuh"

namespace ftune::kernels {

// Turing multiplies 8 columns at a time, and copies through registers.
struct Turing {
  static constexpr int kCapability = 75;
  static constexpr int kSharedBytes = 64 << 10;
  static constexpr int kStages = 1;

  template <typename T>
  __device__ static void multiply_add(float* sums, const std::uint32_t* left,
                                      const std::uint32_t* right) {
    static_assert(std::is_same_v<T, __half>);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(left[2 * i]), "r"(left[2 * i + 1]), "r"(right[i]));
    }
  }

  // Writes zeros, and reads nothing, unless `present`.
  template <typename Word>
  __device__ static void copy(Word* to, const Word* from, bool present) {
    *to = present ? __ldg(from) : Word{};
  }

  // The same, for a pack that is read only once, and so shouldn't stay in the L2 cache.
  __device__ static void stream(uint4* to, const void* from, bool present) {
    copy(to, static_cast<const uint4*>(from), present);
  }

  __device__ static void await_copies() {}
  __device__ static void end_group() {}
  template <int kPending>
  __device__ static void await_groups() {}
};

// Ampere and all later cards. Each gives a thread block at least 99 KiB of shared memory.
struct Ampere {
  static constexpr int kCapability = 80;
  static constexpr int kSharedBytes = 99 << 10;
  static constexpr int kStages = 2;

  template <typename T>
  __device__ static void multiply_add(float* sums, const std::uint32_t* left,
                                      const std::uint32_t* right) {
#define FTUNE_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
    if constexpr (std::is_same_v<T, __half>) {
      FTUNE_MMA("f16");
    } else {
      FTUNE_MMA("bf16");
    }
#undef FTUNE_MMA
  }

  template <typename Word>
  __device__ static void copy(Word* to, const Word* from, bool present) {
    const int bytes = present ? sizeof(Word) : 0;
    if constexpr (sizeof(Word) == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                   "l"(from), "r"(bytes));
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                   "l"(from), "r"(bytes));
    }
  }

  // For a kernel that goes on along the row: the L2 cache fetches 256 bytes at once.
  __device__ static void copy_along(uint4* to, const uint4* from, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(present ? 16 : 0));
  }

  __device__ static void stream(uint4* to, const void* from, bool present) {
    std::uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(present ? 16 : 0), "l"(policy));
  }

  __device__ static void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
  __device__ static void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
  template <int kPending>
  __device__ static void await_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  }
};

// Four 8 × 8 matrices, a word of each for every lane. Each lane gives the address of one row.
template <bool kTransposed>
__device__ void load_matrices(std::uint32_t* words, std::uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }
}

// [kRows, kSize], where kSize is a multiple of 64. Pack p of row r lies at p ^ (r % 8), so that the
// eight rows that ldmatrix reads together fall in different banks.
template <typename Card, typename T, int kRows, int kSize>
class SharedTile {
 public:
  // Starts to copy one head, filled up with zeros. All the thread block's kThreads call it.
  template <int kThreads>
  __device__ void fetch(const Matrix& matrix, Rows rows, int head, int head_size) {
    constexpr int kRowsAtOnce = kThreads / kPacks;
    static_assert(kRows % kRowsAtOnce == 0);
    const int pack = threadIdx.x % kPacks;
    const int first = threadIdx.x / kPacks;
    const int count = pack * kPack < head_size ? rows.count : 0;
    const T* from = element<T>(matrix, rows.first + first, head * head_size + pack * kPack);
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce; ++i, from += kRowsAtOnce * matrix.stride) {
      const int row = first + i * kRowsAtOnce;
      Card::copy(&packs_[row][pack ^ (row % 8)], reinterpret_cast<const uint4*>(from), row < count);
    }
  }

  // 16 rows of `left` from `row` on, times the transpose of this tile.
  template <typename Left>
  __device__ Strip<kRows> scores(const Left& left, int row) const {
    const int lane = lane_index();
    Strip<kRows> sums{};
#pragma unroll
    for (int k = 0; k < kSize; k += 16) {
      const auto a = left.template read<false>(row, k, lane % 16, lane / 16);
#pragma unroll
      for (int n = 0; n < kRows; n += 16) {
        const auto b = read<false>(n, k, lane % 8 + lane / 16 * 8, lane / 8 % 2);
        multiply_add(sums.values + n / 2, a.words, b);
      }
    }
    return sums;
  }

  // `left` times the transpose of this tile's columns from `column` on, a multiple of 64.
  template <int kColumns>
  __device__ Strip<kRows> partial_scores(const Operand<kColumns>& left, int column) const {
    const int lane = lane_index();
    Strip<kRows> sums{};
#pragma unroll
    for (int k = 0; k < kColumns; k += 16) {
#pragma unroll
      for (int n = 0; n < kRows; n += 16) {
        const auto b = read<false>(n, column + k, lane % 8 + lane / 16 * 8, lane / 8 % 2);
        multiply_add(sums.values + n / 2, left.words + k / 4, b);
      }
    }
    return sums;
  }

  // Adds `weights` times this tile's columns from `column` on, a multiple of 64, to `sums`.
  template <int kColumns>
  __device__ void mix(Strip<kColumns>& sums, const Strip<kRows>& weights, int column = 0) const {
    const int lane = lane_index();
    const Operand<kRows> a = round_to<T>(weights);
#pragma unroll
    for (int k = 0; k < kRows; k += 16) {
#pragma unroll
      for (int n = 0; n < kColumns; n += 16) {
        const auto b = read<true>(k, column + n, lane % 16, lane / 16);
        multiply_add(sums.values + n / 2, a.words + k / 4, b);
      }
    }
  }

  // The 16 × 16 block at (row, column). Each lane names a row in it, and one of that row's packs.
  template <bool kTransposed>
  __device__ Operand<16> read(int row, int column, int lane_row, int lane_pack) const {
    const int swizzled = (lane_pack ^ (lane_row % 8)) ^ (column % 64 / kPack);
    const std::uint32_t address =
        shared_address(&packs_[lane_row][swizzled]) + (row * kSize + column / 64 * 64) * sizeof(T);
    Operand<16> block;
    load_matrices<kTransposed>(block.words, address);
    return block;
  }

  // The 16 rows from `row` on.
  __device__ void write(int row, const Operand<kSize>& strip) {
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) {
      const int own = row + strip_row(i % 2);
      auto* const pack = reinterpret_cast<std::uint32_t*>(&packs_[own][i / 2 ^ (own % 8)]);
      pack[lane_index() % kQuad] = strip.words[i];
    }
  }

 private:
  static constexpr int kPacks = kSize / kPack;

  __device__ static void multiply_add(float* sums, const std::uint32_t* left,
                                      const Operand<16>& right) {
    Card::template multiply_add<T>(sums, left, right.words);
    Card::template multiply_add<T>(sums + 4, left, right.words + 2);
  }

  uint4 packs_[kRows][kPacks];
};

}  // namespace ftune::kernels
