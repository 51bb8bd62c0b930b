// The mathematics of attention, on the 16 rows that a warp holds. Every path shares it, because
// mma.sync and wgmma lay their sums out alike.
//
//   S = Q·Kᵀ        P = exp(scale·S − L)    O = P·V           L makes each row of P sum to 1.
//   dP = dO·Vᵀ      dS = P ∘ (dP − D)       D = Σ dO ∘ O      over each row.
//   dV = Pᵀ·dO      dK = scale·dSᵀ·Q        dQ = scale·dS·K
//
// No path stores S. The backward pass is two kernels, one for dQ and one for dK and dV, and each
// computes S and dP for itself. That is seven products where five would do, but no sum crosses
// blocks: there are no atomics, no waiting in turn, and no fp32 copy of dQ.
#pragma once

#include <numbers>
#include <type_traits>

#include "kernels/attention/schedule.cuh"

namespace ftune::kernels {

inline constexpr int kStripRows = 16;
inline constexpr int kQuad = 4;  // The lanes that share a row.

__device__ inline int lane_index() { return threadIdx.x % kWarp; }

// A lane has parts of two rows, one in each half of the strip.
__device__ inline int strip_row(int half) { return lane_index() / kQuad + half * 8; }
constexpr int half_of(int i) { return i / 2 % 2; }

// Its value i lies this many columns after its first.
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int first_column() { return lane_index() % kQuad * 2; }

// fp32 [16, kColumns], spread over a warp.
template <int kColumns>
struct Strip {
  static constexpr int kCount = kStripRows * kColumns / kWarp;
  float values[kCount];

  // Replaces each value with `function(value, i)`.
  template <typename Function>
  __device__ void update(Function function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = function(values[i], i);
  }
};

// A number for each of a lane's two rows.
struct ByRow {
  float halves[2];

  __device__ float operator()(int i) const { return halves[half_of(i)]; }
};

// A number for each column, in shared memory.
struct ByColumn {
  const float* columns;

  __device__ float operator()(int i) const {
    const float2 pair = *reinterpret_cast<const float2*>(columns + first_column() + i / 4 * 8);
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

// A strip rounded to 16 bits. Each four words are the left operand for 16 of its columns.
template <int kColumns>
struct Operand {
  std::uint32_t words[Strip<kColumns>::kCount / 2];
};

template <typename T, int kColumns>
__device__ Operand<kColumns> round_to(const Strip<kColumns>& strip) {
  Operand<kColumns> operand;
#pragma unroll
  for (int i = 0; i < strip.kCount; i += 2) {
    const float2 pair{strip.values[i], strip.values[i + 1]};
    if constexpr (std::is_same_v<T, __half>) {
      reinterpret_cast<__half2&>(operand.words[i / 2]) = __float22half2_rn(pair);
    } else {
      reinterpret_cast<__nv_bfloat162&>(operand.words[i / 2]) = __float22bfloat162_rn(pair);
    }
  }
  return operand;
}

__device__ inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Turns a score into an exponent of 2.
__device__ inline float exponent_scale(const Attention& job) {
  return job.scale * std::numbers::log2e_v<float>;
}

// Sets the scores that causality or the window hides to −∞. The strip starts `row` rows into the
// piece's own, and `column` rows into the others.
template <Side kSide, int kColumns>
__device__ void mask(Strip<kColumns>& scores, const Attention& job, const Piece& piece, int row,
                     int column) {
  constexpr int kSign = kSide == Side::queries ? 1 : -1;
  const auto visible = [&](int distance) { return static_cast<unsigned>(distance) < job.window; };
  const int corner = piece.lead + kSign * (row - column);
  if (visible(corner + kSign * (kStripRows - 1)) && visible(corner - kSign * (kColumns - 1)))
    return;
  const int first = corner + kSign * (strip_row(0) - first_column());
  scores.update([&](float score, int i) {
    return visible(first + kSign * (half_of(i) * 8 - column_of(i))) ? score : -INFINITY;
  });
}

// S becomes P.
template <int kColumns, typename Numbers>
__device__ void exponentiate(Strip<kColumns>& scores, const Attention& job, const Numbers& shifts) {
  const float scale = exponent_scale(job);
  scores.update([&](float score, int i) { return power_of_two(score * scale - shifts(i)); });
}

// dP becomes dS.
template <int kColumns, typename Numbers>
__device__ void through_softmax(Strip<kColumns>& gradient, const Strip<kColumns>& weights,
                                const Numbers& deltas) {
  gradient.update([&](float value, int i) { return weights.values[i] * (value - deltas(i)); });
}

template <int kColumns>
__device__ void multiply(Strip<kColumns>& strip, const ByRow& factors) {
  strip.update([&](float value, int i) { return value * factors(i); });
}

// Writes `strip` to `rows` of `matrix`, `width` columns from `column` on. A quad trades words so
// that each of its lanes has 16 bytes in a row to write.
template <typename T, int kColumns>
__device__ void store_strip(const Matrix& matrix, Rows rows, int column, int width,
                            const Strip<kColumns>& strip) {
  const Operand<kColumns> rounded = round_to<T>(strip);
  const int place = lane_index() % kQuad;
  const auto trade = [&](std::uint32_t& low, std::uint32_t& high, int distance) {
    const bool upper = (place & distance) != 0;
    const std::uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    T* const row = element<T>(matrix, rows.first + strip_row(half), column + place * kPack);
#pragma unroll
    for (int offset = 0; offset < kColumns; offset += kQuad * kPack) {
      const std::uint32_t* const words = rounded.words + offset / 4 + half;
      uint4 pack{words[0], words[2], words[4], words[6]};
      trade(pack.x, pack.y, 1);
      trade(pack.z, pack.w, 1);
      trade(pack.x, pack.z, 2);
      trade(pack.y, pack.w, 2);
      if (strip_row(half) < rows.count && offset + place * kPack < width) {
        *reinterpret_cast<uint4*>(row + offset) = pack;
      }
    }
  }
}

// The softmax of rows that come a strip at a time. Exponents are kept relative to the highest yet.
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

  // Writes O and L.
  template <typename T, int kColumns>
  __device__ void finish(Strip<kColumns>& output, const Attention& job, Rows rows, int head) const {
    ByRow inverse;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = lane_sum(sums_.halves[half], kQuad);
      inverse.halves[half] = __fdividef(1, sum);
      if (first_column() == 0 && strip_row(half) < rows.count) {
        const int64_t row = rows.first + strip_row(half);
        job.log_normalizers[row * job.heads + head] = shifts_.halves[half] + __log2f(sum);
      }
    }
    multiply(output, inverse);
    store_strip<T>(job.output, rows, head * job.head_size, job.head_size, output);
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
    return row < rows.count ? job.log_normalizers[int64_t{rows.first + row} * job.heads + head] : 0;
  };
  return {read(strip_row(0)), read(strip_row(1))};
}

__device__ inline void write_statistics(const AttentionBackward& job, Rows rows, int head,
                                        const ByRow& log_normalizers, const ByRow& deltas) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (first_column() != 0 || strip_row(half) >= rows.count) continue;
    const int row = rows.first + strip_row(half);
    *statistic_at(job, head, kLogNormalizer, row) = log_normalizers.halves[half];
    *statistic_at(job, head, kDelta, row) = deltas.halves[half];
  }
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace ftune::kernels
