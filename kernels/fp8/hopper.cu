// A product in FP8 and a thin one in 16 bits, summed in the same registers, on Hopper:
//
//   y = scale · (s · t · x · Wᵀ + u · Bᵀ)      for a token's scale s, and the weight's t
//
// cuBLAS takes one type at a time, so with it the second term costs a trip through y.
//
// A thread block stays on its multiprocessor, and takes tiles of 128 × 256 of y. One warp feeds a
// ring of stages through TMA; two warpgroups multiply 64 rows each. A stage has 128 bytes of every
// row, whichever the type, so the thin product is just a tile's last stage. Two thread blocks, one
// above the other, form a cluster: each fetches half of their weights for both. The tensor cores
// are the bound.
#include <algorithm>

#include "kernels/fp8.hpp"
#include "kernels/tiles/wgmma.cuh"

namespace ftune::kernels {
namespace {

constexpr int kGroups = 2;
constexpr int kWarps = kGroups * kGroupWarps;  // That multiply.
constexpr int kThreads = (kGroups + 1) * kGroupThreads;
constexpr int kTileRows = kGroups * kGroupRows;
constexpr int kTileColumns = 256;
constexpr int kCluster = 2;
constexpr int kShare = kTileColumns / kCluster;
constexpr int kStages = 4;
constexpr int kStageBytes = 128;  // Of each row.
constexpr int kBand = 8;          // Clusters go down this many tiles, then right, to share L2.

using Sums = Strip<kTileColumns>;

struct TensorMaps {
  CUtensorMap input, weight, thin_input, thin_weight, output;
};

struct Stage {
  PanelTile<kTileRows, kPanelColumns> left;
  PanelTile<kTileColumns, kPanelColumns> right;
};

struct Memory {
  Stage stages[kStages];
  PanelTile<kStripRows, kPanelColumns> outgoing[kWarps][2];
  Ring<kStages> ring;
};

__device__ int stages_for(int64_t bytes) { return static_cast<int>(divide_up(bytes, kStageBytes)); }

// Calls `visit(row, column)` with the corner of each of this thread block's tiles.
template <typename Visit>
__device__ void for_own_tiles(const Matrix& output, Visit visit) {
  const auto down = static_cast<int>(divide_up(output.rows, kCluster * kTileRows));
  const auto across = static_cast<int>(divide_up(output.columns, kTileColumns));
  for (int tile = blockIdx.x / kCluster; tile < down * across; tile += gridDim.x / kCluster) {
    const int top = tile / (kBand * across) * kBand;
    const int height = min(kBand, down - top);
    const int in_band = tile - top * across;
    visit(((top + in_band % height) * kCluster + blockIdx.x % kCluster) * kTileRows,
          in_band / height * kTileColumns);
  }
}

__device__ void feed(const Fp8Product& job, const TensorMaps& maps, Memory& memory) {
  const int share = blockIdx.x % kCluster * kShare;
  Cursor cursor(memory.ring);
  for_own_tiles(job.output, [&](int row, int column) {
    const auto fetch = [&](const CUtensorMap& left, const CUtensorMap& right, int bytes) {
      for (int byte = 0; byte < bytes; byte += kStageBytes) {
        const int slot = cursor.next_empty();
        Stage& stage = memory.stages[slot];
        Barrier& filled = memory.ring.filled[slot];
        filled.announce(sizeof(Stage));
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(&stage.left)),
            "l"(&left), "r"(byte), "r"(row), "r"(filled.address())
            : "memory");
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
                shared_address(stage.right.packs[0][share])),
            "l"(&right), "r"(byte), "r"(column + share), "r"(filled.address()),
            "h"(std::uint16_t{(1 << kCluster) - 1})
            : "memory");
        filled.arrive();
      }
    };
    fetch(maps.input, maps.weight, job.input.columns);
    fetch(maps.thin_input, maps.thin_weight, 2 * job.thin_input.columns);
  });
}

// clang-format off
#define FTUNE_WIDE_WGMMA(kind, layouts) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256" kind " {" FTUNE_NAMES_N256 "}, " \
               "%128, %129, 1, 1, 1" layouts ";" \
               : FTUNE_SUMS_N256 : "l"(left), "l"(right))
// clang-format on

// sums += left · rightᵀ, over 32 bytes.
template <typename T>
__device__ void wide_wgmma(Sums& sums, std::uint64_t left, std::uint64_t right) {
  float* const d = sums.values;
  if constexpr (std::is_same_v<T, std::uint8_t>) {
    FTUNE_WIDE_WGMMA("k32.f32.e4m3.e4m3", "");
  } else if constexpr (std::is_same_v<T, __half>) {
    FTUNE_WIDE_WGMMA("k16.f32.f16.f16", ", 0, 0");
  } else {
    FTUNE_WIDE_WGMMA("k16.f32.bf16.bf16", ", 0, 0");
  }
}

// One of the warps that multiply.
class Multiplier {
 public:
  __device__ Multiplier(Memory& memory, int warp)
      : memory_(memory), cursor_(memory.ring), warp_(warp) {}

  // Adds the products of the next `stages`, at least one. A stage is released while the next is
  // being multiplied.
  template <typename T>
  __device__ void multiply(Sums& sums, int stages) {
    int earlier = 0;
    pin(sums);
    __builtin_assume(stages > 0);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      const int slot = cursor_.next_filled();
      const Place left(memory_.stages[slot].left, warp_ / kGroupWarps * kGroupRows);
      const Place right(memory_.stages[slot].right);
      begin_product();
#pragma unroll
      for (int k = 0; k < kPanelColumns; k += 16) {
        wide_wgmma<T>(sums, left.descriptor(0, k), right.descriptor(0, k));
      }
      end_product();
      await_products<1>();
      if (stage > 0) release(earlier);
      earlier = slot;
    }
    await_products<0>(sums);
    release(earlier);
  }

  // A panel at a time, through shared memory and TMA, which leaves out what overhangs.
  template <typename T>
  __device__ void write(const Sums& sums, const CUtensorMap& map, int row, int column) const {
    const Operand<kTileColumns> rounded = round_to<T>(sums);
    const int lane = lane_index();
#pragma unroll
    for (int panel = 0; panel < kTileColumns / kPanelColumns; ++panel) {
      auto& packs = memory_.outgoing[warp_][panel % 2].packs[0];
      asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
      __syncwarp();
#pragma unroll
      for (int k = 0; k < kPanelColumns; k += 16) {
        const std::uint32_t* words = rounded.words + (panel * kPanelColumns + k) / 4;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         shared_address(&packs[lane % 16][(k / kPack + lane / 16) ^ (lane % 8)])),
                     "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                     : "memory");
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (lane == 0) {
        asm volatile(
            "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
            "cp.async.bulk.commit_group;" ::"l"(&map),
            "r"(2 * (column + panel * kPanelColumns)), "r"(row), "r"(shared_address(packs))
            : "memory");
      }
    }
  }

 private:
  // To both thread blocks, as both write into the slot.
  __device__ void release(int slot) const {
    if (lane_index() >= kCluster) return;
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(
            memory_.ring.emptied[slot].address()),
        "r"(lane_index())
        : "memory");
  }

  Memory& memory_;
  Cursor<kStages> cursor_;
  int warp_;
};

template <typename T>
__device__ void compute(const Fp8Product& job, const TensorMaps& maps, Memory& memory, int warp) {
  Multiplier multiplier(memory, warp);
  const float weight_scale = job.weight.scales[0];
  for_own_tiles(job.output, [&](int top, int column) {
    const int row = top + warp * kStripRows;
    const auto scale_of = [&](int half) {
      return row + strip_row(half) < job.input.rows ? job.input.scales[row + strip_row(half)] : 0;
    };
    const float upper = scale_of(0);
    const float lower = scale_of(1);
    Sums sums{};
    multiplier.multiply<std::uint8_t>(sums, stages_for(job.input.columns));
    multiply(sums, {upper * weight_scale, lower * weight_scale});
    if (job.thin_input.columns > 0)
      multiplier.multiply<T>(sums, stages_for(2 * job.thin_input.columns));
    multiply(sums, {job.scale, job.scale});
    multiplier.write<T>(sums, maps.output, row, column);
  });
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

__device__ void meet_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

template <typename T>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    fp8_product_kernel(const __grid_constant__ Fp8Product job,
                       const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) std::byte bytes[];
  auto& memory = *reinterpret_cast<Memory*>(bytes);
  if (threadIdx.x == 0) {
    memory.ring.initialize(1, kCluster * kWarps);
    asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::
                     : "memory");
  }
  meet_cluster();
  const int warp = uniform(threadIdx.x / kWarp);
  // The last group hands most of its registers to the others. No thread block may end while the
  // other is still releasing its slots.
  if (warp >= kWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kWarps * kWarp) feed(job, maps, memory);
    meet_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    compute<T>(job, maps, memory, warp);
    meet_cluster();
  }
}

// A matrix as rows of bytes, for tiles of `tile_rows`. Past its edges it reads as zeros.
template <typename Stored>
CUtensorMap map_bytes(void* data, const Stored& matrix, int element_bytes, int tile_rows) {
  if (data == nullptr) return {};
  const cuuint64_t sizes[]{static_cast<cuuint64_t>(matrix.columns * element_bytes),
                           static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t strides[]{static_cast<cuuint64_t>(matrix.stride * element_bytes)};
  const cuuint32_t box[]{kStageBytes, static_cast<cuuint32_t>(tile_rows)};
  return encode_map(CU_TENSOR_MAP_DATA_TYPE_UINT8, data, sizes, strides, box);
}

}  // namespace

void fp8_product_on_hopper(const Fp8Product& job, Stream stream) {
  const TensorMaps maps{map_bytes(job.input.codes, job.input, 1, kTileRows),
                        map_bytes(job.weight.codes, job.weight, 1, kShare),
                        map_bytes(job.thin_input.data, job.thin_input, 2, kTileRows),
                        map_bytes(job.thin_weight.data, job.thin_weight, 2, kShare),
                        map_bytes(job.output.data, job.output, 2, kStripRows)};
  const int64_t clusters =
      std::min<int64_t>(card_attribute(cudaDevAttrMultiProcessorCount) / kCluster,
                        divide_up(job.output.rows, kCluster * kTileRows) *
                            divide_up(job.output.columns, kTileColumns));
  const auto kernel = job.output.type == Type::bf16 ? fp8_product_kernel<__nv_bfloat16>
                                                    : fp8_product_kernel<__half>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Memory));
  kernel<<<clusters * kCluster, kThreads, sizeof(Memory), stream>>>(job, maps);
  check_launch("fp8_product");
}

}  // namespace ftune::kernels
