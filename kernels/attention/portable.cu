// FlashAttention-2-style attention by mma.sync, from Turing on. softmax.cuh has the mathematics.
//
// A thread block takes one piece (schedule.cuh), and each of its warps 16 of the piece's rows. The
// thread block keeps its own rows in shared memory and passes the others through (steps.cuh). Heads
// are filled up with zeros to 64, 128 or 256. A warp reads all of a step's rows for its 16, so the
// bandwidth of shared memory is the bound on cards with fast tensor cores, and the tensor cores are
// on the rest.
#include <algorithm>

#include "kernels/attention/paths.hpp"
#include "kernels/attention/steps.cuh"

namespace ftune::kernels {
namespace {

// The largest tiles that fit the card's shared memory and registers.
template <typename CardType, typename Type, bool kAhead, int kPaddedSize>
struct Shape {
  using Card = CardType;
  using T = Type;
  static constexpr bool kLooksAhead = kAhead;
  static constexpr bool kTuring = std::is_same_v<Card, Turing>;
  static constexpr int kSize = kPaddedSize;
  static constexpr int kWarps = kTuring ? (kSize == 256 ? 2 : 4) : (kSize == 128 ? 8 : 4);
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kRows = kWarps * kStripRows;
  static constexpr int kForwardStep = std::min(64, (kTuring ? 4096 : 8192) / kSize);
  static constexpr int kBackwardStep = std::min(kTuring ? 32 : 64, 4096 / kSize);
};

__device__ int first_row_of_warp() { return threadIdx.x / kWarp * kStripRows; }

template <typename S>
struct Forward {
  static constexpr Side kSide = Side::queries;
  static constexpr int kStep = S::kForwardStep;
  static constexpr int kSlices = 1;
  using Stage = KeysAndValues<S, kStep>;

  HeadTile<S, S::kRows> queries;
  Stage stages[S::Card::kStages];

  __device__ void run(const Attention& job, const Piece& piece) {
    const int row = first_row_of_warp();
    fetch_head<S>(queries, job, job.queries, piece.own, piece.head);
    RunningSoftmax softmax;
    Strip<S::kSize> output{};
    const ScoreMask<kSide, S::kLooksAhead> mask(job, piece, row);
    for_each_step<typename S::Card, kSide, kStep>(
        job, piece, row, stages, [&](const Stage& stage, int offset) {
          Strip<kStep> weights = stage.keys.scores(queries, row);
          mask.apply(weights, offset);
          multiply(output, softmax.absorb(weights, job));
          stage.values.mix(output, weights);
        });
    softmax.finish<typename S::T>(output, job, piece.own.after(row), piece.head);
  }
};

template <typename S>
struct QueryGradient {
  static constexpr Side kSide = Side::queries;
  static constexpr int kStep = S::kBackwardStep;
  static constexpr int kSlices = 1;
  using Stage = KeysAndValues<S, kStep>;

  HeadTile<S, S::kRows> queries, output_gradient;
  Stage stages[S::Card::kStages];

  __device__ void run(const AttentionBackward& job, const Piece& piece) {
    const int row = first_row_of_warp();
    const Rows rows = piece.own.after(row);
    fetch_head<S>(queries, job, job.queries, piece.own, piece.head);
    fetch_head<S>(output_gradient, job, job.output_gradient, piece.own, piece.head);
    const ByRow log_sum_exp = read_log_normalizers(job, rows, piece.head);
    const ByRow deltas = compute_deltas<typename S::T>(job, rows, piece.head);
    write_statistics(job, rows, piece.head, log_sum_exp, deltas);

    Strip<S::kSize> sums{};
    const ScoreMask<kSide, S::kLooksAhead> mask(job, piece, row);
    for_each_step<typename S::Card, kSide, kStep>(
        job, piece, row, stages, [&](const Stage& stage, int offset) {
          Strip<kStep> weights = stage.keys.scores(queries, row);
          mask.apply(weights, offset);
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
  using Stage = QueriesAndGradients<S, kStep>;

  HeadTile<S, S::kRows> keys, values;
  Stage stages[S::Card::kStages];

  __device__ void run(const AttentionBackward& job, const Piece& piece) {
    const int row = first_row_of_warp();
    const int slice = blockIdx.y % kSlices * kColumns;
    fetch_head<S>(keys, job, job.keys, piece.own, own_head<kSide>(job, piece));
    fetch_head<S>(values, job, job.values, piece.own, own_head<kSide>(job, piece));

    Strip<kColumns> key_sums{};
    Strip<kColumns> value_sums{};
    const ScoreMask<kSide, S::kLooksAhead> mask(job, piece, row);
    for_each_step<typename S::Card, kSide, kStep>(
        job, piece, row, stages, [&](const Stage& stage, int offset) {
          Strip<kStep> weights = stage.queries.scores(keys, row);
          mask.apply(weights, offset);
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

// Calls `body<S>()` with the Shape for `job`.
template <typename Body>
void with_shape(const Attention& job, int capability, Body body) {
  with_card(job, capability, [&]<typename Card, typename T, bool kAhead> {
    if (job.head_size <= 64) return body.template operator()<Shape<Card, T, kAhead, 64>>();
    if (job.head_size <= 128) return body.template operator()<Shape<Card, T, kAhead, 128>>();
    body.template operator()<Shape<Card, T, kAhead, kWidestPortableHead>>();
  });
}

}  // namespace

void portable_attention(const Attention& job, int capability, Stream stream) {
  with_shape(job, capability, [&]<typename S> {
    start_pass<Forward, S>(job, make_schedule(job, Side::queries, S::kRows, stream), stream);
  });
}

void portable_attention(const AttentionBackward& job, int capability, Stream stream) {
  with_shape(job, capability, [&]<typename S> {
    const int64_t tiles = make_schedule(job, Side::queries, S::kRows, stream);
    start_pass<QueryGradient, S>(job, tiles, stream);
    start_pass<KeyGradient, S>(job, turn_to_keys(job, tiles, S::kRows, stream), stream);
  });
}

}  // namespace ftune::kernels
