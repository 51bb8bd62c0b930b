// Hopper's TMA, and the queues in shared memory through which it feeds a thread block's warps.
#pragma once

#include <cuda.h>

#include "kernels/tiles/mma.cuh"

namespace ftune::kernels {

// Tells the compiler that all lanes have the same value, so that it uses the warp's own registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// TMA moves tiles in panels of 128 bytes a row, and swizzles each as wgmma expects.
inline constexpr int kPanelColumns = 64;

// Describes up to five dimensions, the innermost first, to TMA.
template <int kRank>
CUtensorMap encode_map(CUtensorMapDataType type, void* start, const cuuint64_t (&sizes)[kRank],
                       const cuuint64_t* strides, const cuuint32_t* box,
                       CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    if (function == nullptr) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t steps[]{1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, kRank, start, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

inline constexpr int kFar = 1 << 30;

// Describes `matrix` to TMA, for tiles of `tile_rows`.
//
// A tile must end in zeros where its segment ends, or the next segment's NaN would spread: 0 · NaN
// is NaN. But TMA fills in zeros only past the end of a dimension. So the map has two
// dimensions for rows, of the same stride, and the inner is kFar long. To read n rows, a copy
// starts n before the end of the inner, and chooses the outer to land kFar rows after the first.
// kFar steps in a last dimension go back by as much, since addresses wrap at 2⁶⁴. The map can't
// start before the matrix instead: while it fills in zeros, TMA can fault on a start that
// isn't mapped.
inline CUtensorMap map_tiles(const Matrix& matrix, int tile_rows) {
  const cuuint64_t row_bytes = matrix.stride * sizeof(std::uint16_t);
  const cuuint64_t sizes[]{static_cast<cuuint64_t>(matrix.columns), kFar,
                           static_cast<cuuint64_t>(matrix.rows + 1), kFar + 1};
  const cuuint64_t strides[]{row_bytes, row_bytes, UINT64_MAX / kFar + 1 - row_bytes};
  const cuuint32_t box[]{kPanelColumns, static_cast<cuuint32_t>(tile_rows), 1, 1};
  return encode_map(CU_TENSOR_MAP_DATA_TYPE_UINT16, matrix.data, sizes, strides, box);
}

// The same with a dimension for heads, so that a tile also ends in zeros where its head does.
struct HeadMap {
  CUtensorMap map;
};
inline HeadMap map_heads(const Matrix& matrix, int head_size, int tile_rows) {
  const cuuint64_t row_bytes = matrix.stride * sizeof(std::uint16_t);
  const cuuint64_t sizes[]{static_cast<cuuint64_t>(head_size),
                           static_cast<cuuint64_t>(matrix.columns / head_size), kFar,
                           static_cast<cuuint64_t>(matrix.rows + 1), kFar + 1};
  const cuuint64_t strides[]{head_size * sizeof(std::uint16_t), row_bytes, row_bytes,
                             UINT64_MAX / kFar + 1 - row_bytes};
  const cuuint32_t box[]{kPanelColumns, 1, static_cast<cuuint32_t>(tile_rows), 1, 1};
  return {encode_map(CU_TENSOR_MAP_DATA_TYPE_UINT16, matrix.data, sizes, strides, box)};
}

// Opens each time that it has had its count of arrivals, and all the bytes that were announced.
class Barrier {
 public:
  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's cp.async copies have.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void announce(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // For the even or the odd opening. A new barrier counts as having just had an odd one.
  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred open;\n"
        "again: mbarrier.try_wait.parity.shared.b64 open, [%0], %1;\n"
        "@!open bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ std::uint32_t address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

// One head of kRows rows, in shared memory. In a panel, pack p of row r lies at p ^ (r % 8).
template <int kRows, int kSize>
struct alignas(1024) PanelTile {
  static constexpr int kPanels = kSize / kPanelColumns;
  uint4 packs[kPanels][kRows][kPanelColumns / kPack];

  // Lane 0 starts the copy, and must arrive at `filled` afterwards.
  __device__ void fetch(const CUtensorMap& map, Rows rows, int head, Barrier& filled) {
    if (lane_index() != 0) return;
    const int count = min(rows.count, kRows);
    filled.announce(sizeof(packs));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(packs[panel])),
          "l"(&map), "r"(head * kSize + panel * kPanelColumns), "r"(kFar - count),
          "r"(rows.first + count), "r"(kFar), "r"(filled.address())
          : "memory");
    }
  }

  __device__ void fetch(const HeadMap& heads, Rows rows, int head, Barrier& filled) {
    if (lane_index() != 0) return;
    const int count = min(rows.count, kRows);
    filled.announce(sizeof(packs));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(packs[panel])),
          "l"(&heads.map), "r"(panel * kPanelColumns), "r"(head), "r"(kFar - count),
          "r"(rows.first + count), "r"(kFar), "r"(filled.address())
          : "memory");
    }
  }
};

// The 16 rows of `tile` from `row` on, in registers.
template <int kRows, int kSize>
__device__ Operand<kSize> read_strip(const PanelTile<kRows, kSize>& tile, int row) {
  const int lane = lane_index();
  Operand<kSize> strip;
#pragma unroll
  for (int k = 0; k < kSize; k += 16) {
    const int pack = (k % kPanelColumns / kPack + lane / 16) ^ (lane % 8);
    const uint4& own = tile.packs[k / kPanelColumns][row + lane % 16][pack];
    load_matrices<false>(strip.words + k / 4, shared_address(&own));
  }
  return strip;
}

// The barriers of a ring of slots, which one warp fills and several read.
template <int kSlots>
struct Ring {
  Barrier filled[kSlots];
  Barrier emptied[kSlots];

  __device__ void initialize(int filling_arrivals, int reading_warps) {
    for (Barrier& barrier : filled) barrier.initialize(filling_arrivals);
    for (Barrier& barrier : emptied) barrier.initialize(reading_warps);
  }
};

// A warp's place in a ring.
template <int kSlots>
class Cursor {
 public:
  __device__ explicit Cursor(Ring<kSlots>& ring) : ring_(ring) {}

  // Each waits for the next slot, and returns its number.
  __device__ int next_filled() { return next(ring_.filled, lap_); }
  __device__ int next_empty() { return next(ring_.emptied, lap_ ^ 1); }

  __device__ void release(int slot) {
    __syncwarp();
    if (lane_index() == 0) ring_.emptied[slot].arrive();
  }

 private:
  __device__ int next(Barrier* barriers, int parity) {
    const int slot = slot_;
    barriers[slot].wait(parity);
    if (++slot_ == kSlots) {
      slot_ = 0;
      lap_ ^= 1;
    }
    return slot;
  }

  Ring<kSlots>& ring_;
  int slot_ = 0;
  int lap_ = 0;
};

}  // namespace ftune::kernels
