// FlashAttention-2-style attention by mma.sync, from Turing on. softmax.cuh has the mathematics.
//
// A thread block takes one piece (schedule.cuh), and each of its warps 16 of the piece's rows. The
// thread block keeps its own rows in shared memory and passes the others through, a step at a time;
// from Ampere on, the next step's arrive during this one's products. Heads are filled up with zeros
// to 64, 128 or 256. A warp reads all of a step's rows for its 16, so the bandwidth of shared
// memory is the bound on cards with fast tensor cores, and the tensor cores are on the rest.
#include <algorithm>

#include "kernels/attention/paths.hpp"
#include "kernels/attention/softmax.cuh"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels {
namespace {

// The largest tiles that fit the card's shared memory and registers.
template <typename CardType, typename Type, int kPaddedSize>
struct Shape {
  using Card = CardType;
  using T = Type;
  static constexpr bool kTuring = std::is_same_v<Card, Turing>;
  static constexpr int kSize = kPaddedSize;
  static constexpr int kWarps = kTuring ? (kSize == 256 ? 2 : 4) : (kSize == 128 ? 8 : 4);
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kRows = kWarps * kStripRows;
  static constexpr int kForwardStep = std::min(64, (kTuring ? 4096 : 8192) / kSize);
  static constexpr int kBackwardStep = std::min(kTuring ? 32 : 64, 4096 / kSize);

  template <int kHeight>
  using Tile = SharedTile<Card, T, kHeight, kSize>;

  template <typename Tile>
  __device__ static void fetch(Tile& tile, const Attention& job, const Matrix& matrix, Rows rows,
                               int head) {
    tile.template fetch<kThreads>(matrix, rows, head, job.head_size);
  }
};

__device__ int first_row_of_warp() { return threadIdx.x / kWarp * kStripRows; }

// For each step of a piece, calls `fetch(stage, rows, head)` and, once that and all earlier copies
// have arrived, `use(stage, offset)`.
template <typename Card, Side kSide, int kStep, typename Stage, typename Fetch, typename Use>
__device__ void for_each_step(const Attention& job, const Piece& piece, Stage* stages, Fetch fetch,
                              Use use) {
  Walk<kSide, kStep> walk(piece);
  const auto fetch_into = [&](int stage) {
    fetch(stages[stage], piece.others.after(walk.offset), walk.head(job, piece));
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
    if (first_row_of_warp() < piece.own.count) use(stages[stage], offset);
  }
}

template <typename S, int kStep>
struct KeysAndValues {
  typename S::template Tile<kStep> keys, values;

  __device__ void fetch(const Attention& job, Rows rows, int head) {
    S::fetch(keys, job, job.keys, rows, head);
    S::fetch(values, job, job.values, rows, head);
  }
};

// Each pass is the contents of a thread block's shared memory, and the work on them.
template <typename S>
struct Forward {
  static constexpr Side kSide = Side::queries;
  static constexpr int kStep = S::kForwardStep;
  static constexpr int kSlices = 1;
  using Stage = KeysAndValues<S, kStep>;

  typename S::template Tile<S::kRows> queries;
  Stage stages[S::Card::kStages];

  __device__ void run(const Attention& job, const Piece& piece) {
    const int row = first_row_of_warp();
    S::fetch(queries, job, job.queries, piece.own, piece.head);
    RunningSoftmax softmax;
    Strip<S::kSize> output{};
    for_each_step<typename S::Card, kSide, kStep>(
        job, piece, stages,
        [&](Stage& stage, Rows rows, int head) { stage.fetch(job, rows, head); },
        [&](const Stage& stage, int offset) {
          Strip<kStep> weights = stage.keys.scores(queries, row);
          mask<kSide>(weights, job, piece, row, offset);
          multiply(output, softmax.absorb(weights, job));
          stage.values.mix(output, weights);
        });
    softmax.finish<typename S::T>(output, job, piece.own.after(row), piece.head);
  }
};

template <typename T>
__device__ ByRow compute_deltas(const AttentionBackward& job, Rows rows, int head) {
  ByRow deltas;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = rows.first + strip_row(half);
    const int width = strip_row(half) < rows.count ? job.head_size : 0;
    float sum = 0;
    for (int offset = lane_index() % kQuad * kPack; offset < width; offset += kQuad * kPack) {
      const int column = head * job.head_size + offset;
      sum += dot(load<T>(job.output, row, column), load<T>(job.output_gradient, row, column));
    }
    deltas.halves[half] = lane_sum(sum, kQuad);
  }
  return deltas;
}

template <typename S>
struct QueryGradient {
  static constexpr Side kSide = Side::queries;
  static constexpr int kStep = S::kBackwardStep;
  static constexpr int kSlices = 1;
  using Stage = KeysAndValues<S, kStep>;

  typename S::template Tile<S::kRows> queries, output_gradient;
  Stage stages[S::Card::kStages];

  __device__ void run(const AttentionBackward& job, const Piece& piece) {
    const int row = first_row_of_warp();
    const Rows rows = piece.own.after(row);
    S::fetch(queries, job, job.queries, piece.own, piece.head);
    S::fetch(output_gradient, job, job.output_gradient, piece.own, piece.head);
    const ByRow log_sum_exp = read_log_normalizers(job, rows, piece.head);
    const ByRow deltas = compute_deltas<typename S::T>(job, rows, piece.head);
    write_statistics(job, rows, piece.head, log_sum_exp, deltas);

    Strip<S::kSize> sums{};
    for_each_step<typename S::Card, kSide, kStep>(
        job, piece, stages,
        [&](Stage& stage, Rows keys, int head) { stage.fetch(job, keys, head); },
        [&](const Stage& stage, int offset) {
          Strip<kStep> weights = stage.keys.scores(queries, row);
          mask<kSide>(weights, job, piece, row, offset);
          exponentiate(weights, job, log_sum_exp);
          Strip<kStep> gradient = stage.values.scores(output_gradient, row);
          through_softmax(gradient, weights, deltas);
          stage.keys.mix(sums, gradient);
        });
    multiply(sums, {job.scale, job.scale});
    store_strip<typename S::T>(job.query_gradient, rows, piece.head * job.head_size, job.head_size,
                               sums);
  }
};

// Works on the transposes of S and dP, so that a warp's rows are keys.
template <typename S>
struct KeyGradient {
  static constexpr Side kSide = Side::keys;
  static constexpr int kStep = S::kBackwardStep;
  // Registers hold dK and dV for only so many columns. Wider heads take several thread blocks.
  static constexpr int kColumns = std::min(S::kSize, 128);
  static constexpr int kSlices = S::kSize / kColumns;

  struct Stage {
    typename S::template Tile<kStep> queries, output_gradient;
    float statistics[kStatistics][kStep];

    __device__ void fetch(const AttentionBackward& job, Rows rows, int head) {
      static_assert(kStatistics * kStep <= S::kThreads);
      S::fetch(queries, job, job.queries, rows, head);
      S::fetch(output_gradient, job, job.output_gradient, rows, head);
      const int statistic = threadIdx.x / kStep;
      const int row = threadIdx.x % kStep;
      if (statistic >= kStatistics) return;
      S::Card::copy(&statistics[statistic][row],
                    statistic_at(job, head, statistic, rows.first + row), row < rows.count);
    }
  };

  typename S::template Tile<S::kRows> keys, values;
  Stage stages[S::Card::kStages];

  __device__ void run(const AttentionBackward& job, const Piece& piece) {
    const int row = first_row_of_warp();
    const int slice = blockIdx.y % kSlices * kColumns;
    S::fetch(keys, job, job.keys, piece.own, own_head<kSide>(job, piece));
    S::fetch(values, job, job.values, piece.own, own_head<kSide>(job, piece));

    Strip<kColumns> key_sums{};
    Strip<kColumns> value_sums{};
    for_each_step<typename S::Card, kSide, kStep>(
        job, piece, stages,
        [&](Stage& stage, Rows rows, int head) { stage.fetch(job, rows, head); },
        [&](const Stage& stage, int offset) {
          Strip<kStep> weights = stage.queries.scores(keys, row);
          mask<kSide>(weights, job, piece, row, offset);
          exponentiate(weights, job, ByColumn{stage.statistics[kLogNormalizer]});
          stage.output_gradient.mix(value_sums, weights, slice);
          Strip<kStep> gradient = stage.output_gradient.scores(values, row);
          through_softmax(gradient, weights, ByColumn{stage.statistics[kDelta]});
          stage.queries.mix(key_sums, gradient, slice);
        });
    multiply(key_sums, {job.scale, job.scale});
    const Rows rows = piece.own.after(row);
    const int column = piece.head * job.head_size + slice;
    store_strip<typename S::T>(job.key_gradient, rows, column, job.head_size - slice, key_sums);
    store_strip<typename S::T>(job.value_gradient, rows, column, job.head_size - slice, value_sums);
  }
};

template <typename S, typename Pass, typename Job>
__global__ void __launch_bounds__(S::kThreads) portable_kernel(const __grid_constant__ Job job) {
  if constexpr (kCompiledCapability >= S::Card::kCapability) {
    extern __shared__ uint4 memory[];
    const Piece piece = find_piece<Pass::kSide>(job, S::kRows, blockIdx.x);
    if (piece.own.count > 0) reinterpret_cast<Pass*>(memory)->run(job, piece);
  } else {
    __trap();
  }
}

template <template <typename> typename PassOf, typename S, typename Job>
void start(const Job& job, int64_t tiles, Stream stream) {
  using Pass = PassOf<S>;
  static_assert(sizeof(Pass) <= S::Card::kSharedBytes);
  const auto kernel = portable_kernel<S, Pass, Job>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Pass));
  const dim3 blocks(tiles * heads_on(Pass::kSide, job), Pass::kSlices);
  kernel<<<blocks, S::kThreads, sizeof(Pass), stream>>>(job);
  check_launch("attention");
}

// Calls `body<S>()` with the Shape for `job`.
template <typename Body>
void with_shape(const Attention& job, int capability, Body body) {
  const auto with_size = [&]<typename Card, typename T>(Card /*card*/, T /*type*/) {
    if (job.head_size <= 64) return body.template operator()<Shape<Card, T, 64>>();
    if (job.head_size <= 128) return body.template operator()<Shape<Card, T, 128>>();
    body.template operator()<Shape<Card, T, kWidestAttentionHead>>();
  };
  if (job.queries.type == Type::bf16) return with_size(Ampere(), __nv_bfloat16());
  if (capability >= Ampere::kCapability) return with_size(Ampere(), __half());
  with_size(Turing(), __half());
}

}  // namespace

void portable_attention(const Attention& job, int capability, Stream stream) {
  with_shape(job, capability, [&]<typename S> {
    start<Forward, S>(job, make_schedule(job, Side::queries, S::kRows, stream), stream);
  });
}

void portable_attention(const AttentionBackward& job, int capability, Stream stream) {
  with_shape(job, capability, [&]<typename S> {
    const int64_t tiles = make_schedule(job, Side::queries, S::kRows, stream);
    start<QueryGradient, S>(job, tiles, stream);
    start<KeyGradient, S>(job, turn_to_keys(job, tiles, S::kRows, stream), stream);
  });
}

}  // namespace ftune::kernels
