// Grouped products by wgmma. tiles.cuh says how they are cut.
//
// A thread block stays on its multiprocessor and takes tile after tile. One warp has TMA fill a
// ring of steps, and runs on into the next tile while two warpgroups, with 64 rows each, store
// the last one. The tensor cores bound a wide product, and reading its left factor a low-rank one.
#include "kernels/grouped/tiles.cuh"
#include "kernels/tiles/wgmma.cuh"

namespace ftune::kernels {
namespace {

constexpr int kWideTile = 256;
constexpr int kComputingWarps = kTileRows / kStripRows;
constexpr int kThreads = kComputingWarps * kWarp + kGroupThreads;

struct TensorMaps {
  CUtensorMap left[2];
  CUtensorMap right[2];
};

template <int kColumns, bool kTransposed>
struct BlockMemory {
  static constexpr int kSlots = kColumns == kWideTile ? 4 : 8;
  static constexpr int kRightRows = kTransposed ? kColumns : kInnerStep;

  struct Step {
    PanelTile<kTileRows, kInnerStep> left;
    PanelTile<kRightRows, kTransposed ? kInnerStep : kColumns> right;
  };
  Step steps[kSlots];
  Ring<kSlots> ring;
};

template <int kColumns, bool kTransposed>
__device__ void feed(const GroupedMatmul& job, const TensorMaps& maps,
                     BlockMemory<kColumns, kTransposed>& memory) {
  Cursor cursor(memory.ring);
  const int steps = InnerStep::count(job);
  for_own_tiles<kColumns>(job, [&](const GroupedTile& tile) {
    for (int number = 0; number < steps; ++number) {
      const InnerStep step(job, number);
      const int panel = step.inner.first / kInnerStep;
      const int slot = cursor.next_empty();
      Barrier& filled = memory.ring.filled[slot];
      memory.steps[slot].left.fetch(maps.left[step.term], tile.rows, panel, filled);
      memory.steps[slot].right.fetch(maps.right[step.term],
                                     step.rows_of_right<kTransposed>(job, tile),
                                     kTransposed ? panel : tile.column / kColumns, filled);
      if (lane_index() == 0) filled.arrive();
      __syncwarp();
    }
  });
}

template <typename T, int kColumns, bool kTransposed>
__device__ void compute(const GroupedMatmul& job, BlockMemory<kColumns, kTransposed>& memory,
                        int warp) {
  Cursor cursor(memory.ring);
  const int steps = InnerStep::count(job);
  for_own_tiles<kColumns>(job, [&](const GroupedTile& tile) {
    Strip<kColumns> sums{};
    pin(sums);
    int previous = 0;
    for (int number = 0; number < steps; ++number) {
      const int slot = cursor.next_filled();
      const Place left(memory.steps[slot].left, warp / kGroupWarps * kGroupRows);
      const Place right(memory.steps[slot].right);
      begin_product();
#pragma unroll
      for (int k = 0; k < kInnerStep; k += 16) {
        wgmma<T, true, kTransposed>(sums, left.descriptor(0, k),
                                    kTransposed ? right.descriptor(0, k) : right.descriptor(k, 0));
      }
      end_product();
      await_products<1>();
      if (number > 0) cursor.release(previous);
      previous = slot;
    }
    await_products<0>(sums);
    cursor.release(previous);
    store_sums<T>(job, tile, warp * kStripRows, sums);
  });
}

template <typename T, int kColumns, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_grouped_kernel(const __grid_constant__ GroupedMatmul job,
                          const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) std::byte bytes[];
  auto& memory = *reinterpret_cast<BlockMemory<kColumns, kTransposed>*>(bytes);
  if (threadIdx.x == 0) {
    memory.ring.initialize(1, kComputingWarps);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();

  // The last group, of which one warp feeds, hands most of its registers to the others.
  const int warp = uniform(threadIdx.x / kWarp);
  if (warp >= kComputingWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == kComputingWarps) feed(job, maps, memory);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    compute<T>(job, memory, warp);
  }
}

template <typename T, int kColumns, bool kTransposed>
void start(const GroupedMatmul& job, Stream stream) {
  using Memory = BlockMemory<kColumns, kTransposed>;
  TensorMaps maps{};
  for (int term = 0; term < 2 && job.terms[term].left.columns > 0; ++term) {
    maps.left[term] = map_tiles(job.terms[term].left, kTileRows);
    maps.right[term] = map_tiles(job.terms[term].right, Memory::kRightRows);
  }
  const auto kernel = hopper_grouped_kernel<T, kColumns, kTransposed>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Memory));
  kernel<<<blocks_for(job, kColumns, 1), kThreads, sizeof(Memory), stream>>>(job, maps);
  check_launch("grouped product");
}

template <typename T, int kColumns>
void start(const GroupedMatmul& job, Stream stream) {
  if (job.transposed) return start<T, kColumns, true>(job, stream);
  start<T, kColumns, false>(job, stream);
}

template <typename T>
void start(const GroupedMatmul& job, Stream stream) {
  if (job.output.columns <= kNarrowTile) return start<T, kNarrowTile>(job, stream);
  start<T, kWideTile>(job, stream);
}

}  // namespace

void hopper_grouped_matmul(const GroupedMatmul& job, Stream stream) {
  if (job.output.type == Type::bf16) return start<__nv_bfloat16>(job, stream);
  start<__half>(job, stream);
}

}  // namespace ftune::kernels
