// A persistent thread block on Hopper: one warp that takes pieces from the schedule and has their
// tiles copied in, and warpgroups that compute. Each multiprocessor has one, and it stays until no
// piece is left, so that a piece's tiles arrive while the one before it is finished.
//
// A Pass says what to compute:
//   kSide, kRows, kStep    whose rows a piece owns; how many; how many others a step has
//   kGroups                how many warpgroups compute
//   kLooksAhead            see schedule.cuh
//   Own, Step              the tiles of a piece and of a step, each with a `fetch` for one warp
//   kParts                 how many Steps one step takes, each in a slot of its own
//   maps(job)              the TensorMaps that those use
//   run(job, reader)       a computing warp's work, piece after piece
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "kernels/attention/softmax.cuh"
#include "kernels/tiles/wgmma.cuh"

namespace ftune::kernels {

inline constexpr int kHopperSharedBytes = 227 << 10;
inline constexpr int kWidest = 256;  // Of the heads that these kernels take.

// Only the kernels that look ahead take heads that are narrower than their tiles.
template <bool kLooksAhead>
struct TensorMaps {
  using Map = std::conditional_t<kLooksAhead, HeadMap, CUtensorMap>;
  Map queries, keys, values, output, output_gradient;
};

template <bool kLooksAhead>
auto map_of(const Attention& job, const Matrix& matrix, int tile_rows) {
  if constexpr (kLooksAhead) {
    return map_heads(matrix, job.head_size, tile_rows);
  } else {
    return map_tiles(matrix, tile_rows);
  }
}

template <int kRows, int kSize>
struct KeyValuePanels {
  PanelTile<kRows, kSize> keys, values;

  template <typename Maps>
  __device__ void fetch(const Attention& /*job*/, const Maps& maps, Rows rows, int head,
                        Barrier& filled, int /*part*/ = 0) {
    keys.fetch(maps.keys, rows, head, filled);
    values.fetch(maps.values, rows, head, filled);
  }
};

// The same in two parts, so that each one's slot is freed as soon as its product is made.
template <int kRows, int kSize, int kPartOfKeys>
struct KeysOrValues : PanelTile<kRows, kSize> {
  template <typename Maps>
  __device__ void fetch(const Attention& /*job*/, const Maps& maps, Rows rows, int head,
                        Barrier& filled, int part) {
    PanelTile<kRows, kSize>::fetch(part == kPartOfKeys ? maps.keys : maps.values, rows, head,
                                   filled);
  }
};

// Named barriers, each between two groups. Number 0 is __syncthreads.
__device__ inline void wait_at_barrier(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(2 * kGroupThreads) : "memory");
}

__device__ inline void arrive_at_barrier(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(2 * kGroupThreads) : "memory");
}

// As many slots as fit, steps first.
template <typename Pass>
struct BlockMemory {
  using Own = typename Pass::Own;
  using Step = typename Pass::Step;
  static constexpr int kRoom = kHopperSharedBytes - alignof(Step);
  static constexpr int kOwnSlots =
      2 * sizeof(Own) + 3 * Pass::kParts * sizeof(Step) <= kRoom ? 2 : 1;
  static constexpr int kStepSlots =
      std::min<int>(4 * Pass::kParts, (kRoom - kOwnSlots * sizeof(Own)) / sizeof(Step));
  static_assert(kStepSlots > Pass::kParts);

  Own own[kOwnSlots];
  Step steps[kStepSlots];
  Piece pieces[kOwnSlots];
  Ring<kOwnSlots> own_ring;
  Ring<kStepSlots> step_ring;
  Barrier always_open;
};

// A computing warp's view of the thread block.
template <typename Pass>
class Reader {
 public:
  const int group = uniform(threadIdx.x / kGroupThreads);
  const int row = threadIdx.x / kWarp * kStripRows;  // This warp's first, among the piece's own.
  Piece piece;

  __device__ explicit Reader(BlockMemory<Pass>& memory)
      : memory_(memory), own_(memory.own_ring), steps_(memory.step_ring) {}

  // Waits for the next piece and its own tiles. False if there is none.
  __device__ bool next_piece() {
    own_slot_ = own_.next_filled();
    piece = memory_.pieces[own_slot_];
    piece.others.count = uniform(piece.others.count);
    return piece.others.count > 0;
  }
  __device__ const auto& own() const { return memory_.own[own_slot_]; }
  __device__ void release_own() { own_.release(own_slot_); }

  // Waits for the next step's tiles, and returns their slot.
  __device__ int next_step() { return steps_.next_filled(); }
  __device__ const auto& step(int slot) const { return memory_.steps[slot]; }
  __device__ void release_step(int slot) { steps_.release(slot); }

  // This group's rows of one of the piece's own tiles.
  template <typename Tile>
  __device__ Place share_of(const Tile& tile) const {
    return Place(tile, group * kGroupRows);
  }

  // Has `strip` computed before what follows. Otherwise ptxas moves a wait for products ahead of
  // the arithmetic that was meant to run beside them. It moves nothing across a barrier's loop.
  template <int kColumns>
  __device__ void complete(Strip<kColumns>& strip) {
    pin(strip);
    memory_.always_open.wait(1);
  }

 private:
  BlockMemory<Pass>& memory_;
  Cursor<BlockMemory<Pass>::kOwnSlots> own_;
  Cursor<BlockMemory<Pass>::kStepSlots> steps_;
  int own_slot_ = 0;
};

template <typename Pass, typename Job>
__device__ void feed(const Job& job, const TensorMaps<Pass::kLooksAhead>& maps,
                     BlockMemory<Pass>& memory) {
  Cursor own(memory.own_ring);
  Cursor steps(memory.step_ring);
  const auto publish = [&](const Piece& piece) {
    const int slot = own.next_empty();
    Barrier& filled = memory.own_ring.filled[slot];
    if (piece.own.count > 0)
      memory.own[slot].fetch(job, maps, piece.own, own_head<Pass::kSide>(job, piece), filled);
    if (lane_index() != 0) return;
    memory.pieces[slot] = piece;
    filled.arrive();
  };

  int* const claimed = &schedule_of(job).claimed[static_cast<int>(Pass::kSide)];
  for (int number = blockIdx.x, wave = 1;; ++wave) {
    const Piece piece = find_piece<Pass::kSide, Pass::kLooksAhead>(job, Pass::kRows, number);
    if (piece.own.count == 0) break;
    bool first = true;
    for (Walk<Pass::kSide, Pass::kStep> walk(piece); !walk.done(); walk.advance(job)) {
#pragma unroll
      for (int part = 0; part < Pass::kParts; ++part) {
        const int slot = steps.next_empty();
        Barrier& filled = memory.step_ring.filled[slot];
        memory.steps[slot].fetch(job, maps, piece.others.after(walk.offset), walk.head(job, piece),
                                 filled, part);
        filled.arrive_after_copies();
        if (lane_index() == 0) filled.arrive();
      }
      // Only now, because a slot for a step comes free before one for a piece does.
      if (first) publish(piece);
      first = false;
      __syncwarp();
    }
    if (Pass::kLooksAhead && job.is_regular()) {
      number = 2 * wave * gridDim.x - 1 - number;  // To and fro, so that short pieces meet.
    } else {
      if (lane_index() == 0) number = gridDim.x + atomicAdd(claimed, 1);
      number = uniform(number);
    }
  }
  publish({});
  Ampere::await_copies();
}

template <typename Pass, typename Job>
__global__ void __launch_bounds__((Pass::kGroups + 1) * kGroupThreads, 1)
    hopper_kernel(const __grid_constant__ Job job,
                  const __grid_constant__ TensorMaps<Pass::kLooksAhead> maps) {
  constexpr int kComputingWarps = Pass::kGroups * kGroupWarps;
  extern __shared__ __align__(1024) std::byte bytes[];
  auto& memory = *reinterpret_cast<BlockMemory<Pass>*>(bytes);
  if (threadIdx.x == 0) {
    memory.own_ring.initialize(1, kComputingWarps);
    memory.step_ring.initialize(1 + kWarp, kComputingWarps);
    memory.always_open.initialize(1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();

  // The last group, of which one warp feeds, hands most of its registers to the others.
  static_assert(Pass::kGroups == 2 || Pass::kGroups == 3);
  const int warp = uniform(threadIdx.x / kWarp);
  if (warp >= kComputingWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Pass::kGroups == 2 ? 40 : 32));
    if (warp == kComputingWarps) feed(job, maps, memory);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Pass::kGroups == 2 ? 232 : 160));
    Reader<Pass> reader(memory);
    Pass::run(job, reader);
  }
}

// The schedule, of at most `tiles`, must be for this pass's number of rows.
template <typename Pass, typename Job>
void start_blocks(const Job& job, int64_t tiles, Stream stream) {
  constexpr int kBytes = sizeof(BlockMemory<Pass>);
  static_assert(kBytes <= kHopperSharedBytes);
  const auto kernel = hopper_kernel<Pass, Job>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  const int64_t blocks = std::min<int64_t>(card_attribute(cudaDevAttrMultiProcessorCount),
                                           tiles * heads_on(Pass::kSide, job));
  kernel<<<blocks, (Pass::kGroups + 1) * kGroupThreads, kBytes, stream>>>(job, Pass::maps(job));
  check_launch("attention");
}

}  // namespace ftune::kernels
