// The mathematics of attention, on the 16 rows that a warp holds. Every path shares it.
//
//   S = Q·Kᵀ        P = exp(scale·S − L)    O = P·V           L makes each row of P sum to 1.
//   dP = dO·Vᵀ      dS = P ∘ (dP − D)       D = Σ dO ∘ O      over each row.
//   dV = Pᵀ·dO      dK = scale·dSᵀ·Q        dQ = scale·dS·K
//
// A sink adds exp(sink − L) to that sum, and has the gradient −Σ exp(sink − L)·D over all rows.
//
// No path stores S. The backward pass is two kernels, one for dQ and one for dK and dV, and each
// computes S and dP for itself. That is seven products where five would do, but no two thread
// blocks add to one sum: there are no atomics, no waiting in turn, and no fp32 copy of dQ.
#pragma once

#include <numbers>

#include "kernels/attention/mask.cuh"
#include "kernels/tiles/strip.cuh"

namespace ftune::kernels {

// Turns a score into an exponent of 2.
__device__ inline float exponent_scale(const Attention& job) {
  return job.scale * std::numbers::log2e_v<float>;
}

template <typename T>
__device__ float sink_exponent(const Attention& job, int head) {
  return static_cast<float>(*element<T>(job.sinks, 0, head)) * std::numbers::log2e_v<float>;
}

// S becomes P.
template <int kColumns, typename Numbers>
__device__ void exponentiate(Strip<kColumns>& scores, const Attention& job, const Numbers& shifts) {
  const float scale = exponent_scale(job);
  scores.update([&](float score, int i) { return power_of_two(fmaf(score, scale, -shifts(i))); });
}

// dP becomes dS.
template <int kColumns, typename Numbers>
__device__ void through_softmax(Strip<kColumns>& gradient, const Strip<kColumns>& weights,
                                const Numbers& deltas) {
  gradient.update([&](float value, int i) { return weights.values[i] * (value - deltas(i)); });
}

// Online softmax, of rows that come a strip at a time. Exponents are relative to the highest yet.
class RunningSoftmax {
 public:
  // Turns scores into weights. Returns what sums over earlier weights must be multiplied by.
  template <int kColumns>
  __device__ ByRow absorb(Strip<kColumns>& scores, const Attention& job) {
    ByRow highest{-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      highest.halves[half_of(i)] = fmaxf(highest(i), scores.values[i]);
    }
    ByRow correction;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float score = highest.halves[half];
      score = fmaxf(score, __shfl_xor_sync(kAllLanes, score, 1));
      score = fmaxf(score, __shfl_xor_sync(kAllLanes, score, 2));
      const float shift = fmaxf(shifts_.halves[half], score * exponent_scale(job));
      correction.halves[half] = power_of_two(shifts_.halves[half] - shift);
      shifts_.halves[half] = shift;
      sums_.halves[half] *= correction.halves[half];
    }
    exponentiate(scores, job, shifts_);
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) sums_.halves[half_of(i)] += scores.values[i];
    return correction;
  }

  // Rounds the weights into `rounded`, relative to the same shifts as before. That is as exact,
  // unless they grow too large: it then absorbs nothing, and returns false to the whole warp.
  template <typename T, int kColumns>
  __device__ bool absorb_unless_higher(Strip<kColumns> scores, const Attention& job,
                                       Operand<kColumns>& rounded) {
    constexpr float kHeaviest = 0x1p12F;  // Well within fp16.
    exponentiate(scores, job, shifts_);
    ByRow sums{};
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) sums.halves[half_of(i)] += scores.values[i];
    rounded = round_to<T>(scores);
    if (__any_sync(kAllLanes, fmaxf(sums.halves[0], sums.halves[1]) > kHeaviest)) return false;
    sums_ = {sums_.halves[0] + sums.halves[0], sums_.halves[1] + sums.halves[1]};
    return true;
  }

  // Writes O, from `column` of the head on, and with its first columns L.
  template <typename T, int kColumns>
  __device__ void finish(Strip<kColumns>& output, const Attention& job, Rows rows, int head,
                         int column = 0) const {
    ByRow inverse;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = lane_sum(sums_.halves[half], kQuad);
      float shift = shifts_.halves[half];
      float correction = 1;
      if (job.sinks.data != nullptr) {
        const float sink = sink_exponent<T>(job, head);
        shift = fmaxf(shift, sink);
        correction = power_of_two(shifts_.halves[half] - shift);
        sum = sum * correction + power_of_two(sink - shift);
      }
      inverse.halves[half] = __fdividef(correction, sum);
      if (column + first_column() == 0 && strip_row(half) < rows.count) {
        const int64_t row = rows.first + strip_row(half);
        job.log_sum_exp[row * job.heads + head] = shift + __log2f(sum);
      }
    }
    multiply(output, inverse);
    store_strip<T>(job.output, rows, head * job.head_size + column, job.head_size - column, output);
  }

 private:
  // Finite, so that a row of which nothing is visible yet gets weights of 0 rather than NaN.
  static constexpr float kLowest = -3e38F;

  ByRow shifts_{kLowest, kLowest};
  ByRow sums_{};  // Over this lane's columns only.
};

// The kernel for dQ leaves L and D in `job.statistics`, with tokens side by side, for the next one.
enum Statistic { kLogNormalizer, kDelta, kStatistics };

__device__ inline float* statistic_at(const AttentionBackward& job, int head, int statistic,
                                      int row) {
  return job.statistics + (head * kStatistics + statistic) * job.queries.rows + row;
}

__device__ inline ByRow read_log_normalizers(const Attention& job, Rows rows, int head) {
  const auto read = [&](int row) {
    return row < rows.count ? job.log_sum_exp[int64_t{rows.first + row} * job.heads + head] : 0;
  };
  return {read(strip_row(0)), read(strip_row(1))};
}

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

__device__ inline void write_statistics(const AttentionBackward& job, Rows rows, int head,
                                        const ByRow& log_sum_exp, const ByRow& deltas) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (first_column() != 0 || strip_row(half) >= rows.count) continue;
    const int row = rows.first + strip_row(half);
    *statistic_at(job, head, kLogNormalizer, row) = log_sum_exp.halves[half];
    *statistic_at(job, head, kDelta, row) = deltas.halves[half];
  }
}

}  // namespace ftune::kernels
