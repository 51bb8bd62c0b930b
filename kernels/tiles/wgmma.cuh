// Hopper's matrix products. A warpgroup (four warps) multiplies 64 rows, each warp getting a Strip
// of the result, and goes on with other work until it asks for that.
#pragma once

#include "kernels/tiles/pipeline.cuh"

namespace ftune::kernels {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarp;
inline constexpr int kGroupRows = kGroupWarps * kStripRows;

// Where an operand lies in a PanelTile. wgmma's descriptor has, in units of 16 bytes and in fields
// of 16 bits: the address, the distance to the next panel, and that to the next eight rows.
struct Place {
  std::uint32_t word;
  std::uint32_t panel_size;

  template <int kRows, int kSize>
  __device__ explicit Place(const PanelTile<kRows, kSize>& tile, int row = 0)
      : panel_size(sizeof(tile.packs[0]) / 16) {
    word = uniform(shared_address(tile.packs[0][row]) % (1 << 18) / 16 + (panel_size << 16));
  }

  __device__ std::uint64_t descriptor(int row, int column) const {
    constexpr std::uint64_t kEightRows = std::uint64_t{1024 / 16} << 32;
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    const std::uint32_t offset = column / kPanelColumns * panel_size +
                                 (row * kPanelColumns + column % kPanelColumns) / kPack;
    return kSwizzle128 | kEightRows | (word + offset);
  }
};

// An asm statement takes only literal text and a written-out list of operands. The sums come first.
// clang-format off
#define FTUNE_SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                        "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FTUNE_SUMS_32(i) FTUNE_SUMS_8(i), FTUNE_SUMS_8(i + 8), \
                         FTUNE_SUMS_8(i + 16), FTUNE_SUMS_8(i + 24)
#define FTUNE_SUMS_N32 FTUNE_SUMS_8(0), FTUNE_SUMS_8(8)
#define FTUNE_SUMS_N64 FTUNE_SUMS_32(0)
#define FTUNE_SUMS_N128 FTUNE_SUMS_32(0), FTUNE_SUMS_32(32)
#define FTUNE_SUMS_N256 FTUNE_SUMS_N128, FTUNE_SUMS_32(64), FTUNE_SUMS_32(96)
#define FTUNE_NAMES_N32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FTUNE_NAMES_N64 FTUNE_NAMES_N32 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FTUNE_NAMES_N128 FTUNE_NAMES_N64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FTUNE_NAMES_N256 FTUNE_NAMES_N128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FTUNE_WGMMA_OF(type, n, rest, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" FTUNE_NAMES_N##n "}, " rest ";" : FTUNE_SUMS_N##n : __VA_ARGS__)
#define FTUNE_WGMMA(n, rest, ...) \
  if constexpr (kColumns == n && std::is_same_v<T, __half>) \
    FTUNE_WGMMA_OF("f16", n, rest, __VA_ARGS__); \
  else if constexpr (kColumns == n) \
    FTUNE_WGMMA_OF("bf16", n, rest, __VA_ARGS__)
// clang-format on

// sums = left · right, or left · rightᵀ, over 16 columns of `left`; plus the earlier sums if kAdd.
template <typename T, bool kAdd, bool kTransposed = true, int kColumns>
__device__ void wgmma(Strip<kColumns>& sums, std::uint64_t left, std::uint64_t right) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128 || kColumns == 256);
  float* const d = sums.values;
#define FTUNE_OPERANDS "l"(left), "l"(right), "n"(int{kAdd}), "n"(int{!kTransposed})
  FTUNE_WGMMA(32, "%16, %17, %18, 1, 1, 0, %19", FTUNE_OPERANDS);
  FTUNE_WGMMA(64, "%32, %33, %34, 1, 1, 0, %35", FTUNE_OPERANDS);
  FTUNE_WGMMA(128, "%64, %65, %66, 1, 1, 0, %67", FTUNE_OPERANDS);
  FTUNE_WGMMA(256, "%128, %129, %130, 1, 1, 0, %131", FTUNE_OPERANDS);
#undef FTUNE_OPERANDS
}

// sums += left · right, or left · rightᵀ. `left` is four words of an Operand: 16 of its columns.
template <typename T, bool kTransposed = false, int kColumns>
__device__ void wgmma(Strip<kColumns>& sums, const std::uint32_t* left, std::uint64_t right) {
  static_assert(kColumns == 64 || kColumns == 128 || kColumns == 256);
  float* const d = sums.values;
#define FTUNE_OPERANDS \
  "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(int{!kTransposed})
  FTUNE_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", FTUNE_OPERANDS);
  FTUNE_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", FTUNE_OPERANDS);
  FTUNE_WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, %133", FTUNE_OPERANDS);
#undef FTUNE_OPERANDS
}

// The compiler can't see that products use registers after their asm statements. This keeps it from
// moving other uses of those registers across the call.
template <int kColumns>
__device__ void pin(Strip<kColumns>& strip) {
#pragma unroll
  for (float& value : strip.values) asm volatile("" : "+f"(value)::"memory");
}

template <int kColumns>
__device__ void pin(Operand<kColumns>& operand) {
#pragma unroll
  for (std::uint32_t& word : operand.words) asm volatile("" : "+r"(word)::"memory");
}

__device__ inline void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_product() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the kPending latest products, and names the results that are then ready.
template <int kPending, typename... Strips>
__device__ void await_products(Strips&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

// Starts scores = left · tileᵀ. Keeping `left` in registers from step to step would be a little
// faster, but for some shapes ptxas 13.0 then overwrites it after the first step.
template <typename T, int kRows, int kSize>
__device__ void start_scores(Strip<kRows>& scores, const Place& left,
                             const PanelTile<kRows, kSize>& tile) {
  const Place right(tile);
  begin_product();
  wgmma<T, false>(scores, left.descriptor(0, 0), right.descriptor(0, 0));
#pragma unroll
  for (int k = 16; k < kSize; k += 16) {
    wgmma<T, true>(scores, left.descriptor(0, k), right.descriptor(0, k));
  }
  end_product();
}

// Starts sums += weights · tile.
template <typename T, int kRows, int kSize>
__device__ void start_mix(Strip<kSize>& sums, Operand<kRows>& weights,
                          const PanelTile<kRows, kSize>& tile) {
  const Place right(tile);
  pin(sums);
  pin(weights);
  begin_product();
#pragma unroll
  for (int k = 0; k < kRows; k += 16) {
    wgmma<T>(sums, weights.words + k / 4, right.descriptor(k, 0));
  }
  end_product();
}

}  // namespace ftune::kernels
