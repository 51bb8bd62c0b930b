// What the paths by mma.sync share. A thread block passes the other rows of its piece through
// shared memory, a step at a time; from Ampere on, the next step's arrive during this one's
// products.
//
// A shape `S` has a `Card`, a type `T`, `kLooksAhead`, the padded head size `kSize`, `kThreads`,
// and the `kRows` of a piece. A pass is the contents of a thread block's shared memory, and the
// work on them.
#pragma once

#include "kernels/attention/softmax.cuh"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels {

template <typename S, int kHeight>
using HeadTile = SharedTile<typename S::Card, typename S::T, kHeight, S::kSize>;

template <typename S, typename Tile>
__device__ void fetch_head(Tile& tile, const Attention& job, const Matrix& matrix, Rows rows,
                           int head) {
  tile.template fetch<S::kThreads>(matrix, rows, head, job.head_size);
}

// For each step of a piece, fetches a stage and, once that and all earlier copies have arrived,
// calls `use(stage, offset)`, unless this warp's `row` is past the piece's own.
template <typename Card, Side kSide, int kStep, typename Job, typename Stage, typename Use>
__device__ void for_each_step(const Job& job, const Piece& piece, int row, Stage* stages, Use use) {
  Walk<kSide, kStep> walk(piece);
  const auto fetch_into = [&](int stage) {
    stages[stage].fetch(job, piece.others.after(walk.offset), walk.head(job, piece));
  };
  if constexpr (Card::kStages > 1) fetch_into(0);
  for (int stage = 0; !walk.done(); stage = (stage + 1) % Card::kStages) {
    if constexpr (Card::kStages == 1) {
      __syncthreads();
      fetch_into(0);
    }
    Card::await_copies();
    __syncthreads();
    const int offset = walk.offset;
    walk.advance(job);
    if (Card::kStages > 1 && !walk.done()) fetch_into(1 - stage);
    if (row < piece.own.count) use(stages[stage], offset);
  }
}

template <typename S, int kStep>
struct KeysAndValues {
  HeadTile<S, kStep> keys, values;

  __device__ void fetch(const Attention& job, Rows rows, int head) {
    fetch_head<S>(keys, job, job.keys, rows, head);
    fetch_head<S>(values, job, job.values, rows, head);
  }
};

template <typename S, int kStep>
struct QueriesAndGradients {
  HeadTile<S, kStep> queries, output_gradient;
  float statistics[kStatistics][kStep];

  __device__ void fetch(const AttentionBackward& job, Rows rows, int head) {
    static_assert(kStatistics * kStep <= S::kThreads);
    fetch_head<S>(queries, job, job.queries, rows, head);
    fetch_head<S>(output_gradient, job, job.output_gradient, rows, head);
    const int statistic = threadIdx.x / kStep;
    const int row = threadIdx.x % kStep;
    if (statistic >= kStatistics) return;
    S::Card::copy(&statistics[statistic][row], statistic_at(job, head, statistic, rows.first + row),
                  row < rows.count);
  }
};

template <typename S, typename Pass, typename Job>
__global__ void __launch_bounds__(S::kThreads) attention_kernel(const __grid_constant__ Job job) {
  if constexpr (kCompiledCapability >= S::Card::kCapability) {
    extern __shared__ uint4 memory[];
    const Piece piece = find_piece<Pass::kSide, S::kLooksAhead>(job, S::kRows, blockIdx.x);
    if (piece.own.count > 0) reinterpret_cast<Pass*>(memory)->run(job, piece);
  } else {
    __trap();
  }
}

template <template <typename> typename PassOf, typename S, typename Job>
void start_pass(const Job& job, int64_t tiles, Stream stream) {
  using Pass = PassOf<S>;
  static_assert(sizeof(Pass) <= S::Card::kSharedBytes);
  const auto kernel = attention_kernel<S, Pass, Job>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Pass));
  const dim3 blocks(tiles * heads_on(Pass::kSide, job), Pass::kSlices);
  kernel<<<blocks, S::kThreads, sizeof(Pass), stream>>>(job);
  check_launch("attention");
}

// Calls `body<Card, T, kLooksAhead>()`.
template <typename Body>
void with_card(const Attention& job, int capability, Body body) {
  const auto with = [&]<typename Card, typename T>(Card /*card*/, T /*type*/) {
    if (job.looks_ahead()) return body.template operator()<Card, T, true>();
    body.template operator()<Card, T, false>();
  };
  if (job.queries.type == Type::bf16) return with(Ampere(), __nv_bfloat16());
  if (capability >= Ampere::kCapability) return with(Ampere(), __half());
  with(Turing(), __half());
}

}  // namespace ftune::kernels
