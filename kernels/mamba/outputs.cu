// y, from a chunk's tokens and the state before it. With c as in mamba.cu:
//
//   Mᵢⱼ = exp(cᵢ − cⱼ)·Δⱼ·(Cᵢ·Bⱼ) for j ≤ i        y = M·x + exp(cᵢ)·C·Sᵀ + skip·x
//
// A thread block takes a chunk of one group, and a warp 16 of its keys. C and C·Bᵀ stay in
// registers while the heads pass through shared memory, a slice at a time. Reading the states is
// the bound.
#include "kernels/mamba/tiles.cuh"

namespace ftune::kernels::scan {
namespace {

template <typename S>
struct Outputs {
  static constexpr int kThreads = kTeam;
  static constexpr int kBlocksTogether = 4;

  struct Shared {
    Tile<S, S::kState> b, c;
  };
  struct Stage {
    Tile<S, kSlice> x;
    State<S> state;
    Steps steps;
  };
  union {
    Shared shared;
    Stage stages[S::kCopiesAhead ? 4 : 2];
  };

  __device__ void run(const Mamba& job) {
    const MambaSizes& sizes = job.sizes;
    const int group = blockIdx.x % sizes.groups;
    const Chunk chunk = find_chunk(job, blockIdx.x / sizes.groups);
    if (chunk.count() <= max(chunk.rows().from, 0)) return;
    const int row = warp_index() * kBlock;

    shared.b.fetch({job.convolved, chunk.keys(), column_of_b(sizes, group)});
    shared.c.fetch({job.convolved, chunk.keys(), column_of_c(sizes, group)});
    S::Card::await_copies();
    __syncthreads();
    Left<S> c[S::kStateBlocks];
    Block scores[kChunkBlocks] = {};
#pragma unroll
    for (int n = 0; n < S::kStateBlocks; ++n) {
      c[n] = shared.c.read(row, n * kBlock);
#pragma unroll
      for (int k = 0; k < kChunkBlocks; ++k)
        shared.b.template multiply_add<true>(scores[k], c[n], k * kBlock, n * kBlock);
    }

    Left<S> mixing[kChunkBlocks] = {};
    ByRow reach{};
    float skip = 0;
    Cursor ahead(sizes, group);
    Cursor cursor = ahead;
    typename Tile<S, kSlice>::Source x_source(job.convolved, chunk.keys(), ahead.column());
    typename State<S>::Source state_source(
        state_at<S>(job, /*backward=*/false, chunk.first, ahead.slice));
    stream_through<S, kThreads>(
        stages, sizes.group_slices(),
        [&](Stage& stage) {
          stage.x.fetch(x_source);
          x_source.move_right();
          if (!chunk.is_first()) stage.state.fetch_next(state_source);
          if (ahead.starts_head()) stage.steps.template fetch<S, kTeam>(job, chunk, ahead.head);
          ahead.advance(sizes);
        },
        [&](const Stage& stage) {
          if (row >= chunk.count()) return;
          if (cursor.starts_head()) {
            skip = weight_at<typename S::T>(job.weights.skip, cursor.head);
            const ByRow decay = stage.steps.by_row(kDecay, row);
            reach = {power_of_two(decay.halves[0]), power_of_two(decay.halves[1])};
#pragma unroll
            for (int k = 0; k < kChunkBlocks; ++k) {
              if (k * kBlock <= row) mixing[k] = weighted(scores[k], stage.steps, row, k * kBlock);
            }
          }
          Block y{};
          if (!chunk.is_first()) {
#pragma unroll
            for (int n = 0; n < S::kStateBlocks; ++n)
              stage.state.template multiply_add<true>(y, c[n], 0, n * kBlock);
          }
          const Block x = widen<S>(stage.x.read(row, 0));
          y.update([&](float carried, int i) { return carried * reach(i) + skip * x.values[i]; });
#pragma unroll
          for (int k = 0; k < kChunkBlocks; ++k) stage.x.multiply_add(y, mixing[k], k * kBlock, 0);
          store_block<S>(job.scanned, chunk.rows(), row, cursor.column(), y);
          cursor.advance(sizes);
        });
  }

  // The block of M at (row, column).
  __device__ static Left<S> weighted(Block scores, const Steps& steps, int row, int column) {
    const ByRow later = steps.by_row(kDecay, row);
    const ByColumn earlier = steps.by_column(kDecay, column);
    const ByColumn step = steps.by_column(kStep, column);
    scores.update([&](float score, int i) {
      const float weight = score * power_of_two(later(i) - earlier(i)) * step(i);
      return lead_of(row, column, i) >= 0 ? weight : 0;
    });
    return narrow<S>(scores);
  }
};

}  // namespace

void find_outputs(const Mamba& job, int capability, Stream stream) {
  start_pass<Outputs>(job, capability, chunk_numbers(job) * job.sizes.groups, stream);
}

}  // namespace ftune::kernels::scan
