// The gradients within a chunk, given Y, S and dS of scan.cuh. A token has three roles: its query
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
// Each role has four warps, which take one chunk of one key head together, and sum over that head's
// value heads in registers. A value head is three steps: each half of it, and then the keys.
#pragma once

#include "kernels/delta_net/tiles.cuh"

namespace ftune::kernels::scan::delta {

enum Role { kReading, kRecalling, kWriting, kRoles };

// For half a value head.
template <typename S>
struct ByValue {
  typename S::Square left[kRoles];  // dO, Y and U
  typename S::Wide state;
  typename S::Wide state_gradient;
};

template <typename S>
struct ByKey {
  typename S::Wide queries;
  typename S::Wide keys;
  typename S::Square pairs[2];  // E and F
};

// The writing role's part of dK, on its way to the recalling role.
struct Written {
  float4 values[Strip<kHead>::kCount / 4][kWarpGroup];
};

// Half of Sᵀ before the chunk, and of dSᵀ after it. At a segment's ends they are zero.
__device__ inline Rows rows_before(const DeltaNet& job, const Chunk& chunk, int head, int half) {
  if (chunk.is_first()) return {0, 0};
  return {state_row(job.sizes, chunk.first, head) + half * kChunk, kChunk};
}

__device__ inline Rows rows_after(const DeltaNet& job, const Chunk& chunk, int head, int half) {
  return chunk.is_last() ? Rows{0, 0} : rows_before(job, chunk.after(1), head, half);
}

// What the roles gather for the gradients of one value head's gates.
template <typename T>
struct GateSums {
  Gates<kDeltaGates> gates;
  float dots[kRoles][kChunk];
  float onward[kChunk];       // The part of dots[kWriting] that comes from later chunks.
  float of_beta[kChunk];      // Yᵢ·Uᵢ
  float straddling[kStrips];  // S·dS

  // A token's log α is part of γ, and of its own and every later token's γᵢ. A lane takes two
  // tokens, from the chunk's end backwards.
  __device__ void finish(const DeltaNetBackward& job, const Chunk& chunk, int head) const {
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

// A warp's 16 rows of one role, in registers. The thread block must meet between `share_pairs` and
// `add_within_chunk`, and between `hand_over` and `take_over`.
template <typename S>
class RoleSums {
 public:
  using T = typename S::T;

  __device__ explicit RoleSums(Role role) : role_(role) {}

  __device__ void start_head() {
    pairs_ = {};
    overlap_ = 0;
  }

  // The role's first term, and its products with U. `slice` counts runs of 64 channels.
  template <int kCount>
  __device__ void add_through_states(const ByValue<S>& tiles, const Gates<kCount>& gates,
                                     const DeltaNetBackward& job, const Chunk& chunk, int slice) {
    const Operand<kChunk> left = own_rows<kChunk>(tiles.left[role_]);
    if (role_ == kWriting) {
      overlap_ += own_overlap(tiles);
    } else {
      add_product<S, As::transposed>(pairs_, left, tiles.left[kWriting]);
    }
    Strip<kChunk> values = widen<T>(left);
    ByRow decay = gates.by_row(role_ == kWriting ? kToEnd : kFromStart);
    if (role_ == kRecalling) {
      multiply(values, gates.by_row(kBeta));
      store_strip<T>(job.convolved, keys_of(chunk).after(own_strip()), slice * kChunk, kChunk,
                     values);
      decay = {-decay.halves[0], -decay.halves[1]};
    }
    add_product<S, As::plain>(sums_, round_to<T>(scaled(values, decay)),
                              role_ == kWriting ? tiles.state_gradient : tiles.state);
  }

  __device__ void share_pairs(ByKey<S>& tiles, GateSums<T>& notes) {
    if (role_ == kWriting) {
      notes.straddling[own_strip() / kStripRows] = lane_sum(overlap_);
      return;
    }
    Strip<kChunk> pairs = pairs_;
    if (role_ == kRecalling) {
      const ByRow beta = notes.gates.by_row(kBeta);
      pairs.update([&](float value, int i) {
        const int row = own_strip() + strip_row(half_of(i));
        if (row == first_column() + column_of(i)) notes.of_beta[row] = value;
        return -beta(i) * value;
      });
    }
    notes.gates.decay_pairs(pairs, role_ == kRecalling ? 1 : 0);
    tiles.pairs[role_].write(own_strip(), round_to<T>(pairs));
  }

  // The sums hold the earlier value heads too, so one head's dot products are differences.
  __device__ void add_within_chunk(const ByKey<S>& tiles, GateSums<T>& notes) {
    const auto note_dots = [&](float* into) {
      const ByRow now = dots_with(role_ == kReading ? tiles.queries : tiles.keys);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        into[own_strip() + strip_row(half)] = now.halves[half] - dots_so_far_.halves[half];
      return now;
    };
    if (role_ == kWriting) {
      note_dots(notes.onward);
      add_product<S, As::plain>(sums_, own_columns(tiles.pairs[kReading]), tiles.queries);
    }
    add_product<S, As::plain>(sums_,
                              role_ == kWriting ? own_columns(tiles.pairs[kRecalling])
                                                : own_rows<kChunk>(tiles.pairs[role_]),
                              tiles.keys);
    dots_so_far_ = note_dots(notes.dots[role_]);
  }

  __device__ void hand_over(Written& written) const {
    if (role_ != kWriting) return;
#pragma unroll
    for (int i = 0; i < sums_.kCount; i += 4) {
      const float* const own = sums_.values + i;
      written.values[i / 4][threadIdx.x % kWarpGroup] = {own[0], own[1], own[2], own[3]};
    }
  }

  __device__ void take_over(const Written& written) {
    if (role_ != kRecalling) return;
    sums_.update([&](float sum, int i) {
      const float4 four = written.values[i / 4][threadIdx.x % kWarpGroup];
      const float others[]{four.x, four.y, four.z, four.w};
      return sum + others[i % 4];
    });
  }

  // In place of Q and K.
  __device__ void store(const DeltaNetBackward& job, const Chunk& chunk, const Heads& heads) const {
    if (role_ == kWriting) return;
    store_strip<T>(job.convolved, keys_of(chunk).after(own_strip()),
                   (role_ == kReading ? heads.query : heads.key) * kHead, kHead, sums_);
  }

 private:
  // This lane's part of S·dS.
  __device__ static float own_overlap(const ByValue<S>& tiles) {
    float sum = 0;
#pragma unroll
    for (int column = 0; column < kHead; column += 16) {
      const Strip<16> state = widen<T>(own_rows<16>(tiles.state, column));
      const Strip<16> gradient = widen<T>(own_rows<16>(tiles.state_gradient, column));
#pragma unroll
      for (int i = 0; i < state.kCount; ++i) sum += state.values[i] * gradient.values[i];
    }
    return sum;
  }

  // Each row's dot product with its query or its key.
  __device__ ByRow dots_with(const typename S::Wide& tile) const {
    ByRow dot{};
#pragma unroll
    for (int column = 0; column < kHead; column += 16) {
      const Strip<16> own = widen<T>(own_rows<16>(tile, column));
#pragma unroll
      for (int i = 0; i < own.kCount; ++i)
        dot.halves[half_of(i)] += own.values[i] * sums_.values[column / 2 + i];
    }
    return {lane_sum(dot.halves[0], kQuad), lane_sum(dot.halves[1], kQuad)};
  }

  Role role_;
  Strip<kHead> sums_{};
  ByRow dots_so_far_{};
  Strip<kChunk> pairs_;
  float overlap_;
};

}  // namespace ftune::kernels::scan::delta
