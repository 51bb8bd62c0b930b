// The gradients within a chunk, given Y, S and dS of scan.cu. A token has three roles: its query
// reads the state, its key recalls from the state, and its key writes to it.
//
//   E = D∘(dO·Uᵀ) up to the diagonal          F = −β·D∘(Y·Uᵀ) below the diagonal
//
//   reading:    dQ = exp(γᵢ)·dO·Sᵀ + E·K
//   recalling:  dK = −β·exp(γᵢ)·Y·Sᵀ + F·K
//   writing:    dK = exp(γ − γᵢ)·U·dSᵀ + Eᵀ·Q + Fᵀ·K
//
// γᵢ scales what token i reads and recalls, and divides what it writes. So its gradient is the sum
// of the first two lines' dot products with qᵢ and kᵢ, less the third's. Both sides use E and F as
// they were rounded, and so what should cancel does. Last, dV = β·Y, and dbᵢ = (1 − βᵢ)·Yᵢ·Uᵢ.
//
// A thread block takes one chunk of one key head, and each role has four warps, which sum over that
// head's value heads in registers. Reading the states is the bound.
#include "kernels/delta_net/tiles.cuh"

namespace ftune::kernels::scan::delta {
namespace {

enum Role { kReading, kRecalling, kWriting, kRoles };

template <typename S>
struct ChunkGradients {
  using T = typename S::T;
  static constexpr int kThreads = kRoles * kWarpGroup;
  static constexpr int kBlocksTogether = 1;
  [[maybe_unused]] static constexpr int kFetchers = 2 * kWarpGroup;  // Not when built for Turing.

  // For half a value head.
  struct ByValue {
    typename S::Square left[kRoles];  // dO, Y and U
    typename S::Wide state;
    typename S::Wide state_gradient;
  };
  struct ByKey {
    typename S::Wide queries;
    typename S::Wide keys;
    typename S::Square pairs[2];  // E and F
  };
  union {
    ByValue by_value;
    ByKey by_key;
    float written[Strip<kHead>::kCount][kWarpGroup];
  };
  Gates<kDeltaGates> gates;
  float dots[kRoles][kChunk];
  float onward[kChunk];       // The part of dots[kWriting] that comes from later chunks.
  float of_beta[kChunk];      // Yᵢ·Uᵢ
  float straddling[kStrips];  // S·dS

  __device__ static Role role() { return static_cast<Role>(threadIdx.x / kWarpGroup); }

  __device__ void run(const DeltaNetBackward& job) {
    const DeltaSizes& sizes = job.sizes;
    const Chunk chunk = find_chunk(job, blockIdx.x / sizes.key_heads);
    if (chunk.count() <= 0) return;
    const int first_head = blockIdx.x % sizes.key_heads * sizes.group();
    const Heads heads(sizes, first_head);

    Strip<kHead> sums{};
    ByRow dots_so_far{};
    for (int head = first_head; head < first_head + sizes.group(); ++head) {
      Strip<kChunk> pairs{};
      float overlap = 0;
#pragma unroll 1
      for (int half = 0; half < kHalves; ++half) {
        __syncthreads();
        if (threadIdx.x < kFetchers) fetch_by_value(job, chunk, head, half);
        await_tiles<S>();
        add_through_states(sums, pairs, job, chunk, Heads(sizes, head).value * kHalves + half);
        if (role() == kWriting) overlap += own_overlap();
      }
      __syncthreads();
      if (threadIdx.x < kFetchers) {
        by_key.queries.template fetch<kFetchers>(job.convolved, keys_of(chunk), heads.query, kHead);
        by_key.keys.template fetch<kFetchers>(job.convolved, keys_of(chunk), heads.key, kHead);
      }
      if (role() == kWriting) {
        straddling[own_strip() / kStripRows] = lane_sum(overlap);
      } else {
        share_pairs(pairs);
      }
      await_tiles<S>();
      add_within_chunk(sums, dots_so_far);
      __syncthreads();
      if (threadIdx.x < kWarp) finish_gates(job, chunk, head);
    }

    const int thread = threadIdx.x % kWarpGroup;
    if (role() == kWriting) sums.update([&](float sum, int i) { return written[i][thread] = sum; });
    __syncthreads();
    if (role() == kWriting) return;
    if (role() == kRecalling)
      sums.update([&](float sum, int i) { return sum + written[i][thread]; });
    store_strip<T>(job.convolved, keys_of(chunk).after(own_strip()),
                   (role() == kReading ? heads.query : heads.key) * kHead, kHead, sums);
  }

  __device__ void fetch_by_value(const DeltaNetBackward& job, const Chunk& chunk, int head,
                                 int half) {
    const auto fetch_left = [&](Role whose, const Matrix& matrix, int any_head) {
      by_value.left[whose].template fetch<kFetchers>(matrix, keys_of(chunk),
                                                     any_head * kHalves + half, kChunk);
    };
    fetch_left(kReading, job.scanned, head);
    fetch_left(kRecalling, job.convolved, Heads(job.sizes, head).value);
    fetch_left(kWriting, job.updates, head);
    const auto rows = [&](int key, bool is_zero) {
      return is_zero ? Rows{0, 0} : Rows{state_row(job.sizes, key, head) + half * kChunk, kChunk};
    };
    by_value.state.template fetch<kFetchers>(job.states, rows(chunk.first, chunk.is_first()), 0,
                                             kHead);
    by_value.state_gradient.template fetch<kFetchers>(
        job.state_gradients, rows(chunk.first + kChunk, chunk.is_last()), 0, kHead);
    if (half == 0) gates.template fetch<S, kFetchers>(job, chunk, head);
  }

  // Each role's first term, and its products with U. `slice` counts runs of 64 channels.
  __device__ void add_through_states(Strip<kHead>& sums, Strip<kChunk>& pairs,
                                     const DeltaNetBackward& job, const Chunk& chunk,
                                     int slice) const {
    const Operand<kChunk> left = own_rows<kChunk>(by_value.left[role()]);
    if (role() != kWriting) add_product<S, As::transposed>(pairs, left, by_value.left[kWriting]);
    Strip<kChunk> values = widen<T>(left);
    ByRow decay = gates.by_row(role() == kWriting ? kToEnd : kFromStart);
    if (role() == kRecalling) {
      multiply(values, gates.by_row(kBeta));
      store_strip<T>(job.convolved, keys_of(chunk).after(own_strip()), slice * kChunk, kChunk,
                     values);
      decay = {-decay.halves[0], -decay.halves[1]};
    }
    add_product<S, As::plain>(sums, round_to<T>(scaled(values, decay)),
                              role() == kWriting ? by_value.state_gradient : by_value.state);
  }

  // This lane's part of S·dS.
  __device__ float own_overlap() const {
    float sum = 0;
#pragma unroll
    for (int column = 0; column < kHead; column += 16) {
      const Strip<16> state = widen<T>(own_rows<16>(by_value.state, column));
      const Strip<16> gradient = widen<T>(own_rows<16>(by_value.state_gradient, column));
#pragma unroll
      for (int i = 0; i < state.kCount; ++i) sum += state.values[i] * gradient.values[i];
    }
    return sum;
  }

  __device__ void share_pairs(Strip<kChunk>& pairs) {
    if (role() == kRecalling) {
      const ByRow beta = gates.by_row(kBeta);
      pairs.update([&](float value, int i) {
        const int row = own_strip() + strip_row(half_of(i));
        if (row == first_column() + column_of(i)) of_beta[row] = value;
        return -beta(i) * value;
      });
    }
    gates.decay_pairs(pairs, role() == kRecalling ? 1 : 0);
    by_key.pairs[role()].write(own_strip(), round_to<T>(pairs));
  }

  // Each row's dot product with its query or its key.
  __device__ ByRow dots_of(const Strip<kHead>& sums) const {
    ByRow dot{};
#pragma unroll
    for (int column = 0; column < kHead; column += 16) {
      const Strip<16> own =
          widen<T>(own_rows<16>(role() == kReading ? by_key.queries : by_key.keys, column));
#pragma unroll
      for (int i = 0; i < own.kCount; ++i)
        dot.halves[half_of(i)] += own.values[i] * sums.values[column / 2 + i];
    }
    return {lane_sum(dot.halves[0], kQuad), lane_sum(dot.halves[1], kQuad)};
  }

  // The sums hold the earlier value heads too, so one head's dot products are differences.
  __device__ void add_within_chunk(Strip<kHead>& sums, ByRow& dots_so_far) {
    const auto note_dots = [&](float* into) {
      const ByRow now = dots_of(sums);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        into[own_strip() + strip_row(half)] = now.halves[half] - dots_so_far.halves[half];
      return now;
    };
    if (role() == kWriting) {
      note_dots(onward);
      add_product<S, As::plain>(sums, own_columns(by_key.pairs[kReading]), by_key.queries);
    }
    add_product<S, As::plain>(sums,
                              role() == kWriting ? own_columns(by_key.pairs[kRecalling])
                                                 : own_rows<kChunk>(by_key.pairs[role()]),
                              by_key.keys);
    dots_so_far = note_dots(dots[role()]);
  }

  // A token's log α is part of γ, and of its own and every later token's γᵢ. A lane takes two
  // tokens, from the chunk's end backwards.
  __device__ void finish_gates(const DeltaNetBackward& job, const Chunk& chunk, int head) const {
    const int last = kChunk - 1 - 2 * lane_index();
    const auto of_gamma = [&](int token) {
      return dots[kReading][token] + dots[kRecalling][token] - dots[kWriting][token];
    };
    const float overlap = lane_index() < kStrips ? straddling[lane_index()] : 0;
    const float of_whole =
        lane_sum(onward[last] + onward[last - 1] + gates.whole_decay(chunk) * overlap);
    float gradient = of_whole + running_sum(of_gamma(last) + of_gamma(last - 1));
    for (int token = last - 1; token <= last; gradient -= of_gamma(token++)) {
      if (token >= chunk.count()) break;
      const int64_t key = chunk.first + token;
      const float of_a = gradient * gates.values[kLogAlphaByA][token];
      *element<T>(job.key_gradient, key, column_of_a(job.sizes, head)) = static_cast<T>(of_a);
      *element<T>(job.key_gradient, key, column_of_b(job.sizes, head)) =
          static_cast<T>((1 - gates.values[kBeta][token]) * of_beta[token]);
      const int64_t place = key * job.sizes.value_heads + head;
      if (job.partials.dt_bias != nullptr) job.partials.dt_bias[place] = of_a;
      if (job.partials.a_log != nullptr)
        job.partials.a_log[place] = gradient * gates.values[kLogAlpha][token];
    }
  }
};

}  // namespace

void find_gradients(const DeltaNetBackward& job, int capability, Stream stream) {
  start_pass<ChunkGradients>(job, capability, chunk_numbers(job) * job.sizes.key_heads, stream);
}

}  // namespace ftune::kernels::scan::delta
