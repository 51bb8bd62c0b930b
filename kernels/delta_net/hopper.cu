// The scans of scan.cuh and the gradients of gradients.cuh, by wgmma and TMA. A multiprocessor has
// one thread block, whose tiles arrive while it works on earlier ones. Memory bandwidth is the
// bound.
#include <algorithm>

#include "kernels/code_path.hpp"
#include "kernels/delta_net/gradients.cuh"
#include "kernels/delta_net/hopper_tiles.cuh"
#include "kernels/delta_net/scan.cuh"

namespace ftune::kernels::scan::delta {
namespace {

// A thread block takes one value head through one segment, and a warpgroup half of that head. One
// more warp fetches the chunks, and one for each half sends its results on.
template <typename S, bool kForward>
struct Scan {
  using T = typename S::T;
  static constexpr int kGroups = kHalves;
  static constexpr int kSlots = 2;

  struct Slot : ScanTiles<S> {
    typename S::Square values[kHalves];  // V or dO
  };
  struct Results {
    typename S::Wide state;      // Sᵀ before the chunk, or dSᵀ after it.
    typename S::Square updates;  // U, or Y, which goes in place of V.
    typename S::Square output;   // O
  };
  Slot slots[kSlots];
  Results results[kHalves];
  ScanGates gates[kSlots];
  Ring<kSlots> ring;
  Ring<1> result_rings[kHalves];

  __device__ void initialize() {
    ring.initialize(kFillingArrivals, kGroups * kGroupWarps);
    for (Ring<1>& own : result_rings) own.initialize(kGroupWarps, 1);
  }

  __device__ static int segment(const DeltaNet& job) { return blockIdx.x / job.sizes.value_heads; }
  __device__ static int head(const DeltaNet& job) { return blockIdx.x % job.sizes.value_heads; }

  template <typename Visit>
  __device__ static void for_own_chunks(const DeltaNet& job, Visit visit) {
    Chunk chunk = kForward ? first_chunk(job, segment(job)) : last_chunk(job, segment(job));
    for (int left = uniform(divide_up(chunk.end - chunk.start, kChunk)); left > 0; --left) {
      visit(chunk);
      chunk = chunk.after(kForward ? 1 : -1);
    }
  }

  __device__ void serve(const DeltaNet& job, const Maps& maps, int warp) {
    if (warp < kHalves) send(job, maps, warp);
    if (warp == kHalves) feed(job, maps);
  }

  __device__ void feed(const DeltaNet& job, const Maps& maps) {
    const Heads heads(job.sizes, head(job));
    Cursor cursor(ring);
    for_own_chunks(job, [&](const Chunk& chunk) {
      const int slot = cursor.next_empty();
      Barrier& filled = ring.filled[slot];
      Slot& tiles = slots[slot];
      const Rows rows = keys_of(chunk);
      tiles.keys.fetch(maps.convolved, rows, heads.key, filled);
      tiles.queries.fetch(maps.convolved, rows, heads.query, filled);
      tiles.inverse.fetch(maps.inverses, rows, head(job), filled);
      tiles.scores.fetch(maps.scores, rows, head(job), filled);
      for (int half = 0; half < kHalves; ++half) {
        tiles.values[half].fetch(kForward ? maps.convolved : maps.scanned, rows,
                                 (kForward ? heads.value : head(job)) * kHalves + half, filled);
      }
      gates[slot].template fetch<S, kWarp>(job, chunk, head(job));
      finish_filling(filled);
    });
    S::Card::await_copies();
  }

  __device__ void send(const DeltaNet& job, const Maps& maps, int half) {
    const Results& own = results[half];
    const int slice = head(job) * kHalves + half;
    Cursor cursor(result_rings[half]);
    for_own_chunks(job, [&](const Chunk& chunk) {
      const int slot = cursor.next_filled();
      if constexpr (kForward) {
        own.output.store(maps.scanned, keys_of(chunk), slice);
        if (job.updates.data != nullptr) own.updates.store(maps.updates, keys_of(chunk), slice);
        if (job.states.data != nullptr)
          own.state.store(maps.states, rows_before(job, chunk, head(job), half), 0);
      } else {
        own.updates.store(maps.convolved, keys_of(chunk),
                          Heads(job.sizes, head(job)).value * kHalves + half);
        own.state.store(maps.state_gradients, rows_after(job, chunk, head(job), half), 0);
      }
      await_stores();
      cursor.release(slot);
    });
  }

  __device__ void compute(const DeltaNet& job, int half) {
    Cursor cursor(ring);
    Cursor result_cursor(result_rings[half]);
    Strip<kHead> state{};
    for_own_chunks(job, [&](const Chunk& chunk) {
      const Operand<kHead> found = round_to<T>(state);
      const int slot = cursor.next_filled();
      const Slot& tiles = slots[slot];
      Operand<kChunk> updates;
      Operand<kChunk> output;
      if constexpr (kForward) {
        updates = tiles.find_updates(state, found, tiles.values[half], gates[slot], chunk);
        output = tiles.find_output(found, updates, gates[slot]);
      } else {
        const auto direct =
            tiles.back_through_output(state, tiles.values[half], gates[slot], chunk);
        updates = tiles.back_through_updates(state, found, direct, gates[slot]);
      }
      cursor.release(slot);

      result_cursor.next_empty();
      results[half].state.write(own_strip(), found);
      results[half].updates.write_transposed(own_strip(), updates);
      if constexpr (kForward) results[half].output.write_transposed(own_strip(), output);
      publish_to_tma();
      __syncwarp();
      if (lane_index() == 0) result_rings[half].filled[0].arrive();
    });
    if constexpr (kForward) keep_last_state(job, segment(job), head(job), half, state);
  }
};

template <typename S>
using ForwardScan = Scan<S, true>;
template <typename S>
using BackwardScan = Scan<S, false>;

// A thread block takes every n-th chunk of a key head, and a warpgroup one role. One more warp
// fills a ring with the steps' tiles.
template <typename S>
struct ChunkGradients {
  static constexpr int kGroups = kRoles;
  static constexpr int kSlots = 4;

  struct KeyStep {
    union {
      ByKey<S> tiles;
      Written written;
    };
    GateSums<typename S::T> notes;
  };
  union Slot {
    ByValue<S> by_value;
    KeyStep by_key;
  };
  Slot slots[kSlots];
  ScanGates gates[2];  // For the steps by value. The ring reaches over two heads' at most.
  Ring<kSlots> ring;

  __device__ void initialize() { ring.initialize(kFillingArrivals, kGroups * kGroupWarps); }

  // Calls `visit(chunk, first value head)`.
  template <typename Visit>
  __device__ static void for_own_chunks(const DeltaNet& job, Visit visit) {
    const DeltaSizes& sizes = job.sizes;
    for (int i = blockIdx.x; i < chunk_numbers(job) * sizes.key_heads; i += gridDim.x) {
      const Chunk chunk = find_chunk(job, i / sizes.key_heads);
      if (uniform(chunk.count()) > 0) visit(chunk, i % sizes.key_heads * sizes.group());
    }
  }

  __device__ void serve(const DeltaNetBackward& job, const Maps& maps, int warp) {
    if (warp > 0) return;
    Cursor cursor(ring);
    int turn = 0;
    for_own_chunks(job, [&](const Chunk& chunk, int first_head) {
      const Rows rows = keys_of(chunk);
      for (int head = first_head; head < first_head + job.sizes.group(); ++head, turn ^= 1) {
        const Heads heads(job.sizes, head);
#pragma unroll 1
        for (int half = 0; half < kHalves; ++half) {
          const int slot = cursor.next_empty();
          Barrier& filled = ring.filled[slot];
          ByValue<S>& tiles = slots[slot].by_value;
          tiles.left[kReading].fetch(maps.scanned, rows, head * kHalves + half, filled);
          tiles.left[kRecalling].fetch(maps.convolved, rows, heads.value * kHalves + half, filled);
          tiles.left[kWriting].fetch(maps.updates, rows, head * kHalves + half, filled);
          tiles.state.fetch(maps.states, rows_before(job, chunk, head, half), 0, filled);
          tiles.state_gradient.fetch(maps.state_gradients, rows_after(job, chunk, head, half), 0,
                                     filled);
          if (half == 0) gates[turn].template fetch<S, kWarp>(job, chunk, head);
          finish_filling(filled);
        }
        const int slot = cursor.next_empty();
        Barrier& filled = ring.filled[slot];
        KeyStep& step = slots[slot].by_key;
        step.tiles.queries.fetch(maps.convolved, rows, heads.query, filled);
        step.tiles.keys.fetch(maps.convolved, rows, heads.key, filled);
        step.notes.gates.template fetch<S, kWarp>(job, chunk, head);
        finish_filling(filled);
      }
    });
    S::Card::await_copies();
  }

  __device__ static void meet() {
    asm volatile("bar.sync 1, %0;" ::"n"(kGroups * kWarpGroup) : "memory");
  }

  __device__ void compute(const DeltaNetBackward& job, int role) {
    Cursor cursor(ring);
    int turn = 0;
    for_own_chunks(job, [&](const Chunk& chunk, int first_head) {
      RoleSums<S> own(static_cast<Role>(role));
      const int last_head = first_head + job.sizes.group() - 1;
      for (int head = first_head; head <= last_head; ++head, turn ^= 1) {
        own.start_head();
#pragma unroll 1
        for (int half = 0; half < kHalves; ++half) {
          const int slot = cursor.next_filled();
          own.add_through_states(slots[slot].by_value, gates[turn], job, chunk,
                                 Heads(job.sizes, head).value * kHalves + half);
          cursor.release(slot);
        }
        const int slot = cursor.next_filled();
        KeyStep& step = slots[slot].by_key;
        own.share_pairs(step.tiles, step.notes);
        meet();
        own.add_within_chunk(step.tiles, step.notes);
        meet();
        if (head == last_head) {
          own.hand_over(step.written);
          meet();
          own.take_over(step.written);
        }
        publish_to_tma();
        if (threadIdx.x < kWarp) step.notes.finish(job, chunk, head);
        cursor.release(slot);
      }
      own.store(job, chunk, Heads(job.sizes, first_head));
    });
  }
};

// A pass lies in shared memory. Its kGroups warpgroups compute, with most of the registers of one
// more, whose warps serve them.
template <typename Pass, typename Job>
__global__ void __launch_bounds__((Pass::kGroups + 1) * kWarpGroup, 1)
    hopper_kernel(const __grid_constant__ Job job, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) uint4 memory[];
  Pass& pass = *reinterpret_cast<Pass*>(memory);
  if (threadIdx.x == 0) pass.initialize();
  publish_to_tma();
  __syncthreads();

  static_assert(Pass::kGroups == 2 || Pass::kGroups == 3);
  const int warp = uniform(threadIdx.x / kWarp);
  if (warp >= Pass::kGroups * kGroupWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Pass::kGroups == 2 ? 56 : 32));
    pass.serve(job, maps, warp % kGroupWarps);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Pass::kGroups == 2 ? 224 : 160));
    pass.compute(job, warp / kGroupWarps);
  }
}

template <template <typename> typename PassOf, typename Job>
void start(const Job& job, const Matrix& state_gradients, int blocks, Stream stream) {
  const auto map = [](const Matrix& matrix) {
    return matrix.data != nullptr ? map_tiles(matrix, kChunk) : CUtensorMap{};
  };
  const Maps maps{map(job.convolved), map(job.scanned), map(job.inverses),   map(job.scores),
                  map(job.updates),   map(job.states),  map(state_gradients)};
  launch_in_16_bits(job, [&]<typename T> {
    using Pass = PassOf<HopperSetting<T>>;
    static_assert(sizeof(Pass) <= 227 << 10);
    const auto kernel = hopper_kernel<Pass, Job>;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Pass));
    kernel<<<blocks, (Pass::kGroups + 1) * kWarpGroup, sizeof(Pass), stream>>>(job, maps);
  });
  path_taken = CodePath::hopper;
}

}  // namespace

void hopper_scan_forward(const DeltaNet& job, Stream stream) {
  start<ForwardScan>(job, {}, job.segments * job.sizes.value_heads, stream);
}

void hopper_scan_backward(const DeltaNetBackward& job, Stream stream) {
  start<BackwardScan>(job, job.state_gradients, job.segments * job.sizes.value_heads, stream);
}

void hopper_find_gradients(const DeltaNetBackward& job, Stream stream) {
  const int blocks = std::min(chunk_numbers(job) * job.sizes.key_heads,
                              card_attribute(cudaDevAttrMultiProcessorCount));
  start<ChunkGradients>(job, job.state_gradients, blocks, stream);
}

}  // namespace ftune::kernels::scan::delta
