// Attention with heads of up to 512, by mma.sync. softmax.cuh has the mathematics.
//
// One warp's registers can't hold the sums of 16 such rows. So four warps share 16 of a piece's
// rows, and each has 128 columns: of the sums, and of those rows themselves, which never pass
// through shared memory. Each gets a quarter of every score from its columns, and all four add the
// quarters up in the same order. A piece has only 32 rows, so the L2 cache's bandwidth is the
// bound.
#include "kernels/attention/paths.hpp"
#include "kernels/attention/steps.cuh"

namespace ftune::kernels {
namespace {

constexpr int kSharers = 4;
constexpr int kStrips = 2;
constexpr int kColumns = kWidestAttentionHead / kSharers;
constexpr int kStep = 16;

template <typename CardType, typename Type, bool kAhead>
struct WideShape {
  using Card = CardType;
  using T = Type;
  static constexpr bool kLooksAhead = kAhead;
  static constexpr int kSize = kWidestAttentionHead;
  static constexpr int kThreads = kStrips * kSharers * kWarp;
  static constexpr int kRows = kStrips * kStripRows;
};

__device__ int own_strip() { return threadIdx.x / kWarp / kSharers; }
__device__ int own_quarter() { return threadIdx.x / kWarp % kSharers; }
__device__ int own_row() { return own_strip() * kStripRows; }
__device__ int own_column() { return own_quarter() * kColumns; }

// This warp's part of the piece's own rows, filled up with zeros.
template <typename T>
__device__ Operand<kColumns> load_own(const Attention& job, const Matrix& matrix,
                                      const Piece& piece, int head) {
  const Rows rows = piece.own.after(own_row());
  Operand<kColumns> own;
#pragma unroll
  for (int i = 0; i < Strip<kColumns>::kCount; i += 2) {
    const int row = strip_row(half_of(i));
    const int column = own_column() + first_column() + column_of(i);
    const T* const pair = element<T>(matrix, rows.first + row, head * job.head_size + column);
    own.words[i / 2] = row < rows.count && column < job.head_size
                           ? __ldg(reinterpret_cast<const std::uint32_t*>(pair))
                           : 0;
  }
  return own;
}

template <typename T>
__device__ void store_own(const Attention& job, const Matrix& matrix, const Piece& piece,
                          const Strip<kColumns>& sums) {
  store_strip<T>(matrix, piece.own.after(own_row()), piece.head * job.head_size + own_column(),
                 job.head_size - own_column(), sums);
}

// Where the warps that share rows meet, once in a step.
template <int kProducts>
class Quarters {
 public:
  __device__ void add_up(Strip<kStep> (&scores)[kProducts]) {
    auto& shared = values_[own_strip()];
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float* const four = scores[i / 2].values + i % 2 * 4;
      shared[own_quarter()][i][lane_index()] = {four[0], four[1], four[2], four[3]};
    }
    asm volatile("bar.sync %0, %1;" ::"r"(1 + own_strip()), "n"(kSharers * kWarp) : "memory");
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      float* const four = scores[i / 2].values + i % 2 * 4;
      four[0] = four[1] = four[2] = four[3] = 0;
#pragma unroll
      for (int quarter = 0; quarter < kSharers; ++quarter) {
        const float4 part = shared[quarter][i][lane_index()];
        four[0] += part.x;
        four[1] += part.y;
        four[2] += part.z;
        four[3] += part.w;
      }
    }
  }

 private:
  static_assert(Strip<kStep>::kCount == 8);
  static constexpr int kFours = 2 * kProducts;

  float4 values_[kStrips][kSharers][kFours][kWarp];
};

template <typename S>
struct WideForward {
  static constexpr Side kSide = Side::queries;
  static constexpr int kSlices = 1;
  using T = typename S::T;
  using Stage = KeysAndValues<S, kStep>;

  Stage stages[S::Card::kStages];
  Quarters<1> quarters;

  __device__ void run(const Attention& job, const Piece& piece) {
    const Operand<kColumns> queries = load_own<T>(job, job.queries, piece, piece.head);
    RunningSoftmax softmax;
    Strip<kColumns> output{};
    const ScoreMask<kSide, S::kLooksAhead> mask(job, piece, own_row());
    for_each_step<typename S::Card, kSide, kStep>(
        job, piece, own_row(), stages, [&](const Stage& stage, int offset) {
          Strip<kStep> weights[]{stage.keys.partial_scores(queries, own_column())};
          quarters.add_up(weights);
          mask.apply(weights[0], offset);
          multiply(output, softmax.absorb(weights[0], job));
          stage.values.mix(output, weights[0], own_column());
        });
    softmax.finish<T>(output, job, piece.own.after(own_row()), piece.head, own_column());
  }
};

template <typename S>
struct WideQueryGradient {
  static constexpr Side kSide = Side::queries;
  static constexpr int kSlices = 1;
  using T = typename S::T;
  using Stage = KeysAndValues<S, kStep>;

  Stage stages[S::Card::kStages];
  Quarters<2> quarters;

  __device__ void run(const AttentionBackward& job, const Piece& piece) {
    const Rows rows = piece.own.after(own_row());
    const ByRow log_sum_exp = read_log_normalizers(job, rows, piece.head);
    const ByRow deltas = compute_deltas<T>(job, rows, piece.head);
    if (own_quarter() == 0) write_statistics(job, rows, piece.head, log_sum_exp, deltas);
    const Operand<kColumns> queries = load_own<T>(job, job.queries, piece, piece.head);
    const Operand<kColumns> output_gradient =
        load_own<T>(job, job.output_gradient, piece, piece.head);

    Strip<kColumns> sums{};
    const ScoreMask<kSide, S::kLooksAhead> mask(job, piece, own_row());
    for_each_step<typename S::Card, kSide, kStep>(
        job, piece, own_row(), stages, [&](const Stage& stage, int offset) {
          Strip<kStep> both[]{stage.keys.partial_scores(queries, own_column()),
                              stage.values.partial_scores(output_gradient, own_column())};
          quarters.add_up(both);
          auto& [weights, gradient] = both;
          mask.apply(weights, offset);
          exponentiate(weights, job, log_sum_exp);
          through_softmax(gradient, weights, deltas);
          stage.keys.mix(sums, gradient, own_column());
        });
    multiply(sums, {job.scale, job.scale});
    store_own<T>(job, job.query_gradient, piece, sums);
  }
};

// Works on the transposes of S and dP, so that a warp's rows are keys.
template <typename S>
struct WideKeyGradient {
  static constexpr Side kSide = Side::keys;
  static constexpr int kSlices = 1;
  using T = typename S::T;
  using Stage = QueriesAndGradients<S, kStep>;

  Stage stages[S::Card::kStages];
  Quarters<2> quarters;

  __device__ void run(const AttentionBackward& job, const Piece& piece) {
    const Operand<kColumns> keys = load_own<T>(job, job.keys, piece, own_head<kSide>(job, piece));
    const Operand<kColumns> values =
        load_own<T>(job, job.values, piece, own_head<kSide>(job, piece));

    Strip<kColumns> key_sums{};
    Strip<kColumns> value_sums{};
    const ScoreMask<kSide, S::kLooksAhead> mask(job, piece, own_row());
    for_each_step<typename S::Card, kSide, kStep>(
        job, piece, own_row(), stages, [&](const Stage& stage, int offset) {
          Strip<kStep> both[]{stage.queries.partial_scores(keys, own_column()),
                              stage.output_gradient.partial_scores(values, own_column())};
          quarters.add_up(both);
          auto& [weights, gradient] = both;
          mask.apply(weights, offset);
          exponentiate(weights, job, ByColumn{stage.statistics[kLogNormalizer]});
          stage.output_gradient.mix(value_sums, weights, own_column());
          through_softmax(gradient, weights, ByColumn{stage.statistics[kDelta]});
          stage.queries.mix(key_sums, gradient, own_column());
        });
    multiply(key_sums, {job.scale, job.scale});
    store_own<T>(job, job.key_gradient, piece, key_sums);
    store_own<T>(job, job.value_gradient, piece, value_sums);
  }
};

}  // namespace

void wide_attention(const Attention& job, int capability, Stream stream) {
  with_card(job, capability, [&]<typename Card, typename T, bool kAhead> {
    using S = WideShape<Card, T, kAhead>;
    start_pass<WideForward, S>(job, make_schedule(job, Side::queries, S::kRows, stream), stream);
  });
}

void wide_attention(const AttentionBackward& job, int capability, Stream stream) {
  with_card(job, capability, [&]<typename Card, typename T, bool kAhead> {
    using S = WideShape<Card, T, kAhead>;
    const int64_t tiles = make_schedule(job, Side::queries, S::kRows, stream);
    start_pass<WideQueryGradient, S>(job, tiles, stream);
    start_pass<WideKeyGradient, S>(job, turn_to_keys(job, tiles, S::kRows, stream), stream);
  });
}

}  // namespace ftune::kernels
