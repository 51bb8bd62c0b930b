// The state between each two chunks of a segment, and its gradient. With c as in mamba.cu:
//
//   forward:   S  ← exp(c)·S  + Σⱼ exp(c − cⱼ)·Δⱼ·xⱼ·Bⱼᵀ
//   backward:  dS ← exp(c)·dS + Σᵢ exp(cᵢ)·dyᵢ·Cᵢᵀ
//
// A warp keeps a slice of one head's state in registers, in fp32, and goes through a segment's
// chunks in turn. The warps of a thread block share B or C. Writing the states is the bound.
#include "kernels/mamba/tiles.cuh"

namespace ftune::kernels::scan {
namespace {

constexpr int kWarps = kTeam / kWarp;

constexpr int blocks_in_group(const MambaSizes& sizes) {
  return static_cast<int>(divide_up(sizes.group_slices(), kWarps));
}

template <typename S>
struct Carry {
  static constexpr int kThreads = kTeam;
  static constexpr int kBlocksTogether = 2;
  using Sums = Block[S::kStateBlocks];

  struct Stage {
    Tile<S, kWarps * kSlice> values;  // x or dy
    Tile<S, S::kState> shared;        // B or C
    Steps steps[kWarps];
  };
  Stage stages[S::kCopiesAhead ? 3 : 2];

  __device__ void run(const Mamba& job, Direction direction) {
    const MambaSizes& sizes = job.sizes;
    const bool backward = direction == Direction::backward || blockIdx.y == 1;
    const int each_segment = sizes.groups * blocks_in_group(sizes);
    const int segment = blockIdx.x / each_segment;
    const int group = blockIdx.x % each_segment / blocks_in_group(sizes);
    const int skipped = blockIdx.x % blocks_in_group(sizes) * kWarps;
    const int first_slice = group * sizes.group_slices() + skipped;
    const int slices = min(sizes.group_slices() - skipped, kWarps);
    const int warp = warp_index();
    const int slice = first_slice + warp;
    const int head = slice / sizes.head_slices();

    const bool stores_state = job.recurrent_states.data != nullptr;
    Chunk chunk = first_chunk(job, segment);
    const int crossings = (chunk.end - chunk.start - 1) / kChunk;
    if (backward) chunk = chunk.after(crossings);
    Chunk ahead = chunk;
    Sums state = {};
    stream_through<S, kThreads>(
        stages, stores_state ? crossings + 1 : crossings,
        [&](Stage& stage) {
          stage.values.fetch({backward ? job.scanned : job.convolved,
                              backward ? ahead.rows() : ahead.keys(), first_slice * kSlice,
                              slices * kSlice});
          stage.shared.fetch({job.convolved, ahead.keys(),
                              backward ? column_of_c(sizes, group) : column_of_b(sizes, group)});
          if (warp < slices) stage.steps[warp].template fetch<S, kWarp>(job, ahead, head);
          ahead = ahead.after(backward ? -1 : 1);
        },
        [&](const Stage& stage) {
          if (warp >= slices) return;
          absorb(state, stage, warp, backward);
          const int key = backward ? chunk.first : chunk.first + kChunk;
          if (key < chunk.end) store(state, state_at<S>(job, backward, key, slice));
          chunk = chunk.after(backward ? -1 : 1);
        });
    if (stores_state && warp < slices) store_state(state, job, segment, slice);
  }

  __device__ static void absorb(Sums& state, const Stage& stage, int warp, bool backward) {
    const Steps& steps = stage.steps[warp];
    const float whole = steps.whole_decay();
    const float kept = power_of_two(whole);
#pragma unroll
    for (int n = 0; n < S::kStateBlocks; ++n) multiply(state[n], {kept, kept});
#pragma unroll
    for (int key = 0; key < kChunk; key += kBlock) {
      const ByColumn decay = steps.by_column(kDecay, key);
      const ByColumn step = steps.by_column(kStep, key);
      Block values = widen<S>(stage.values.template read<true>(key, warp * kSlice));
      values.update([&](float value, int i) {
        const float size = step(i);
        return value *
               (power_of_two(backward ? decay(i) : whole - decay(i)) * (backward ? 1 : size));
      });
      const Left<S> left = narrow<S>(values);
#pragma unroll
      for (int n = 0; n < S::kStateBlocks; ++n)
        stage.shared.multiply_add(state[n], left, key, n * kBlock);
    }
  }

  // In the order of `Quarters`.
  __device__ static void store(const Sums& state, typename S::T* stored) {
#pragma unroll
    for (int n = 0; n < S::kStateBlocks; ++n) {
      const Left<S> block = narrow<S>(state[n]);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int pair = (4 * n + quarter) * kWarp + lane_index();
        if constexpr (S::kFp32) {
          reinterpret_cast<float2*>(stored)[pair] = {block.values[2 * quarter],
                                                     block.values[2 * quarter + 1]};
        } else {
          reinterpret_cast<std::uint32_t*>(stored)[pair] = block.words[quarter];
        }
      }
    }
  }

  __device__ static void store_state(const Sums& state, const Mamba& job, int segment, int slice) {
    const MambaSizes& sizes = job.sizes;
    auto* const memory = element<float>(job.recurrent_states, job.slots[segment],
                                        (sizes.taps - 1) * sizes.channels());
    const int outputs[] = {sizes.channel_in(slice * kSlice + strip_row(0)),
                           sizes.channel_in(slice * kSlice + strip_row(1))};
#pragma unroll
    for (int n = 0; n < S::kStateBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < Block::kCount; ++i) {
        const int output = outputs[half_of(i)];
        const int column = n * kBlock + first_column() + column_of(i);
        if (output >= 0 && column < sizes.state_size)
          memory[output * sizes.state_size + column] = state[n].values[i];
      }
    }
  }
};

}  // namespace

void carry_states(const Mamba& job, Direction direction, int capability, Stream stream) {
  const dim3 blocks(job.segments * job.sizes.groups * blocks_in_group(job.sizes),
                    direction == Direction::both ? 2 : 1);
  start_pass<Carry>(job, capability, blocks, stream, direction);
}

}  // namespace ftune::kernels::scan
