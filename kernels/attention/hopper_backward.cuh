// Attention's backward pass on Hopper: a kernel for dQ, and one for dK and dV. The tensor cores are
// the bound.
#pragma once

#include "kernels/attention/hopper_block.cuh"

namespace ftune::kernels {

inline constexpr int kBackwardGroups = 2;
inline constexpr int kBackwardRows = kBackwardGroups * kGroupRows;

template <typename T, int kSize>
__device__ ByRow dot_rows(const Operand<kSize>& left, const Operand<kSize>& right) {
  ByRow sums{};
#pragma unroll
  for (int i = 0; i < Strip<kSize>::kCount; ++i) {
    const auto value_of = [i](const Operand<kSize>& operand) {
      const auto bits = static_cast<std::uint16_t>(operand.words[i / 2] >> (i % 2 * 16));
      return static_cast<float>(reinterpret_cast<const T&>(bits));
    };
    sums.halves[half_of(i)] += value_of(left) * value_of(right);
  }
  return {lane_sum(sums.halves[0], kQuad), lane_sum(sums.halves[1], kQuad)};
}

template <typename T, int kSize, bool kAhead>
struct QueryGradient {
  static constexpr bool kLooksAhead = kAhead;
  static constexpr Side kSide = Side::queries;
  static constexpr int kGroups = kBackwardGroups;
  static constexpr int kRows = kBackwardRows;
  static constexpr int kStep = kSize == kWidest ? 64 : 128;
  // The widest heads leave room for only a step and a half.
  static constexpr int kParts = kSize == kWidest ? 2 : 1;
  using Step =
      std::conditional_t<kParts == 2, KeysOrValues<kStep, kSize, 1>, KeyValuePanels<kStep, kSize>>;

  // The widest heads leave no room for the output, which is then read from memory.
  static constexpr bool kHoldsOutput = kSize < kWidest;

  struct Own {
    PanelTile<kBackwardRows, kSize> queries, outputs[kHoldsOutput ? 2 : 1];  // dO, and O.

    __device__ void fetch(const Attention& /*job*/, const TensorMaps<kAhead>& maps, Rows rows,
                          int head, Barrier& filled) {
      queries.fetch(maps.queries, rows, head, filled);
      outputs[0].fetch(maps.output_gradient, rows, head, filled);
      if constexpr (kHoldsOutput) outputs[1].fetch(maps.output, rows, head, filled);
    }
  };

  static TensorMaps<kAhead> maps(const AttentionBackward& job) {
    return {.queries = map_of<kAhead>(job, job.queries, kBackwardRows),
            .keys = map_of<kAhead>(job, job.keys, kStep),
            .values = map_of<kAhead>(job, job.values, kStep),
            .output = map_of<kAhead>(job, job.output, kBackwardRows),
            .output_gradient = map_of<kAhead>(job, job.output_gradient, kBackwardRows)};
  }

  __device__ static void run(const AttentionBackward& job, Reader<QueryGradient>& reader) {
    while (reader.next_piece()) run_piece(job, reader);
  }

  // A step's last product is waited for only once the next step's first has been started.
  __device__ static void run_piece(const AttentionBackward& job, Reader<QueryGradient>& reader) {
    const Piece& piece = reader.piece;
    const ScoreMask<kSide, kAhead> mask(job, piece, reader.row);
    const Rows rows = piece.own.after(reader.row);
    const Own& own = reader.own();
    const ByRow log_sum_exp = read_log_normalizers(job, rows, piece.head);
    ByRow deltas;
    if constexpr (kHoldsOutput) {
      deltas = dot_rows<T>(read_strip(own.outputs[1], reader.row),
                           read_strip(own.outputs[0], reader.row));
    } else {
      deltas = compute_deltas<T>(job, rows, piece.head);
    }
    const Place queries = reader.share_of(own.queries);
    const Place output_gradient = reader.share_of(own.outputs[0]);

    Strip<kSize> sums{};
    int slot = -1;
    const auto end_earlier_step = [&](int earlier) {
      await_products<1>(sums);
      if (earlier >= 0) reader.release_step(earlier);
    };
    for (Walk<kSide, kStep> walk(piece); !walk.done(); walk.advance(job)) {
      const int earlier = slot;
      slot = reader.next_step();
      Strip<kStep> weights;
      Strip<kStep> gradient;
      const PanelTile<kStep, kSize>* keys = nullptr;
      if constexpr (kParts == 2) {  // The values first: the next keys wait for their slot.
        const int values = slot;
        start_scores<T>(gradient, output_gradient, reader.step(values));
        end_earlier_step(earlier);
        slot = reader.next_step();
        keys = &reader.step(slot);
        start_scores<T>(weights, queries, *keys);
        await_products<1>(gradient);
        reader.release_step(values);
        await_products<0>(weights);
      } else {
        keys = &reader.step(slot).keys;
        start_scores<T>(weights, queries, *keys);
        end_earlier_step(earlier);
        start_scores<T>(gradient, output_gradient, reader.step(slot).values);
        await_products<1>(weights);
      }
      mask.apply(weights, walk.offset);
      exponentiate(weights, job, log_sum_exp);
      reader.complete(weights);
      await_products<0>(gradient);
      if (walk.offset == 0) reader.release_own();
      through_softmax(gradient, weights, deltas);
      Operand<kStep> rounded = round_to<T>(gradient);
      start_mix<T>(sums, rounded, *keys);
    }
    await_products<0>(sums);
    reader.release_step(slot);

    write_statistics(job, rows, piece.head, log_sum_exp, deltas);
    multiply(sums, {job.scale, job.scale});
    const int size = kAhead ? job.head_size : kSize;
    store_strip<T>(job.query_gradient, rows, piece.head * size, size, sums);
  }
};

// The kernels for dK and dV work on the transposes of S and dP, so that a warp's rows are keys.
template <int kStep, int kSize>
struct QueriesAndGradient {
  PanelTile<kStep, kSize> queries, output_gradient;
  float statistics[kStatistics][kStep];

  template <bool kAhead>
  static TensorMaps<kAhead> maps(const AttentionBackward& job, int own_rows) {
    return {.queries = map_of<kAhead>(job, job.queries, kStep),
            .keys = map_of<kAhead>(job, job.keys, own_rows),
            .values = map_of<kAhead>(job, job.values, own_rows),
            .output_gradient = map_of<kAhead>(job, job.output_gradient, kStep)};
  }

  template <typename Maps>
  __device__ void fetch(const AttentionBackward& job, const Maps& maps, Rows rows, int head,
                        Barrier& filled, int /*part*/ = 0) {
    queries.fetch(maps.queries, rows, head, filled);
    output_gradient.fetch(maps.output_gradient, rows, head, filled);
    // TMA would need these to start on 16 bytes, and segments start anywhere.
#pragma unroll
    for (int i = 0; i < kStatistics * kStep; i += kWarp) {
      const int statistic = i / kStep;
      const int row = i % kStep + lane_index();
      Ampere::copy(&statistics[statistic][row],
                   statistic_at(job, head, statistic, rows.first) + row, row < rows.count);
    }
  }
};

template <typename T, int kSize, bool kAhead>
struct KeyGradient {
  static constexpr bool kLooksAhead = kAhead;
  static constexpr Side kSide = Side::keys;
  static constexpr int kGroups = kBackwardGroups;
  static constexpr int kRows = kBackwardRows;
  static constexpr int kStep = 192 - kSize;  // What the registers that dK and dV leave can hold.
  using Own = KeyValuePanels<kRows, kSize>;
  static constexpr int kParts = 1;
  using Step = QueriesAndGradient<kStep, kSize>;

  static auto maps(const AttentionBackward& job) { return Step::template maps<kAhead>(job, kRows); }

  __device__ static void run(const AttentionBackward& job, Reader<KeyGradient>& reader) {
    while (reader.next_piece()) run_piece(job, reader);
  }

  // Whether a group has keys, and the step at `offset` has a query that may see the first.
  __device__ static bool is_seen(const Piece& piece, int group, int offset) {
    const int first_key = group * kGroupRows;
    return uniform(first_key < piece.own.count &&
                   (kAhead || first_key < piece.lead + offset + kStep));
  }

  __device__ static void run_piece(const AttentionBackward& job, Reader<KeyGradient>& reader) {
    const Piece& piece = reader.piece;
    const ScoreMask<kSide, kAhead> mask(job, piece, reader.row);
    const Place keys = reader.share_of(reader.own().keys);
    const Place values = reader.share_of(reader.own().values);

    Strip<kSize> key_sums{};
    Strip<kSize> value_sums{};
    for (Walk<kSide, kStep> walk(piece); !walk.done(); walk.advance(job)) {
      const int slot = reader.next_step();
      if (!is_seen(piece, reader.group, walk.offset)) {
        reader.release_step(slot);
        continue;
      }
      const Step& step = reader.step(slot);
      Strip<kStep> weights;
      Strip<kStep> gradient;
      start_scores<T>(weights, keys, step.queries);
      start_scores<T>(gradient, values, step.output_gradient);
      await_products<1>(weights);
      mask.apply(weights, walk.offset);
      exponentiate(weights, job, ByColumn{step.statistics[kLogNormalizer]});
      reader.complete(weights);
      await_products<0>(gradient);
      through_softmax(gradient, weights, ByColumn{step.statistics[kDelta]});
      Operand<kStep> rounded_gradient = round_to<T>(gradient);
      Operand<kStep> rounded_weights = round_to<T>(weights);
      start_mix<T>(value_sums, rounded_weights, step.output_gradient);
      start_mix<T>(key_sums, rounded_gradient, step.queries);
      await_products<0>(key_sums, value_sums);
      reader.release_step(slot);
    }
    reader.release_own();

    const Rows rows = piece.own.after(reader.row);
    multiply(key_sums, {job.scale, job.scale});
    const int size = kAhead ? job.head_size : kSize;
    store_strip<T>(job.key_gradient, rows, piece.head * size, size, key_sums);
    store_strip<T>(job.value_gradient, rows, piece.head * size, size, value_sums);
  }
};

// Takes strips from each thread of the first of two groups to its like in the second.
template <int kColumns>
class Handover {
 public:
  // The second group calls this first of all.
  __device__ static void open() { arrive_at_barrier(kEmptied); }

  __device__ void give(const Strip<kColumns>& strip) {
    wait_at_barrier(kEmptied);
#pragma unroll
    for (int i = 0; i < kFours; ++i)
      fours_[i][threadIdx.x % kGroupThreads] = reinterpret_cast<const float4*>(strip.values)[i];
    arrive_at_barrier(kFilled);
  }

  __device__ Strip<kColumns> take() const {
    Strip<kColumns> strip;
    wait_at_barrier(kFilled);
#pragma unroll
    for (int i = 0; i < kFours; ++i)
      reinterpret_cast<float4*>(strip.values)[i] = fours_[i][threadIdx.x % kGroupThreads];
    arrive_at_barrier(kEmptied);
    return strip;
  }

 private:
  enum { kFilled = 1, kEmptied };
  static constexpr int kFours = Strip<kColumns>::kCount / 4;

  float4 fours_[kFours][kGroupThreads];
};

// A group's registers can't hold both dK and dV of the widest heads. So the two groups have the
// same keys: the first makes P and dV, and the second dP, dS and dK.
template <typename T, bool kAhead>
struct KeyGradient<T, kWidest, kAhead> {
  static constexpr bool kLooksAhead = kAhead;
  static constexpr Side kSide = Side::keys;
  static constexpr int kGroups = 2;
  static constexpr int kRows = kGroupRows;
  static constexpr int kStep = 64;
  static constexpr int kParts = 1;
  using Step = QueriesAndGradient<kStep, kWidest>;

  struct Own : KeyValuePanels<kRows, kWidest> {
    mutable Handover<kStep> weights;
  };

  static auto maps(const AttentionBackward& job) { return Step::template maps<kAhead>(job, kRows); }

  __device__ static void run(const AttentionBackward& job, Reader<KeyGradient>& reader) {
    if (reader.group == 1) Handover<kStep>::open();
    while (reader.next_piece()) run_piece(job, reader);
  }

  __device__ static void run_piece(const AttentionBackward& job, Reader<KeyGradient>& reader) {
    const Piece& piece = reader.piece;
    const bool of_values = reader.group == 0;
    const int row = reader.row % kRows;
    const ScoreMask<kSide, kAhead> mask(job, piece, row);
    const Own& own = reader.own();
    const Place left(of_values ? own.keys : own.values);

    Strip<kWidest> sums{};
    for (Walk<kSide, kStep> walk(piece); !walk.done(); walk.advance(job)) {
      const int slot = reader.next_step();
      const Step& step = reader.step(slot);
      Strip<kStep> scores;
      start_scores<T>(scores, left, of_values ? step.queries : step.output_gradient);
      await_products<0>(scores);
      if (of_values) {
        mask.apply(scores, walk.offset);
        exponentiate(scores, job, ByColumn{step.statistics[kLogNormalizer]});
        own.weights.give(scores);
      } else {
        through_softmax(scores, own.weights.take(), ByColumn{step.statistics[kDelta]});
      }
      Operand<kStep> rounded = round_to<T>(scores);
      start_mix<T>(sums, rounded, of_values ? step.output_gradient : step.queries);
      await_products<0>(sums);
      reader.release_step(slot);
    }
    reader.release_own();

    if (!of_values) multiply(sums, {job.scale, job.scale});
    const int size = kAhead ? job.head_size : kWidest;
    store_strip<T>(of_values ? job.value_gradient : job.key_gradient, piece.own.after(row),
                   piece.head * size, size, sums);
  }
};

}  // namespace ftune::kernels
