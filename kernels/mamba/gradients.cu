// The gradients of x, B and C in a chunk, from the state S before it and the gradient dS of the
// state after it. With c as in mamba.cu, Lᵢⱼ = exp(cᵢ − cⱼ) for j ≤ i, and W = (dy·xᵀ) ∘ L ∘ Δⱼ:
//
//   dC = Σ over heads of  W·B  + exp(cᵢ)·dy·S
//   dB = Σ over heads of  Wᵀ·C + exp(c − cⱼ)·Δⱼ·x·dS
//   dx = Δⱼ·((C·Bᵀ ∘ L)ᵀ·dy + exp(c − cⱼ)·B·dSᵀ) + skip·dy
//
// A thread block takes a chunk of one group, whose heads pass through shared memory a slice at a
// time. The first two lines mirror each other, so two teams run the same code: one has the keys as
// the later tokens i, and one as the earlier tokens j, with all matrices transposed. A warp has 16
// keys. The gradients overwrite x, B and C, which no other thread block reads. One thread block's
// sums fill a multiprocessor's registers, so the latency of mma.sync and ldmatrix is the bound.
#include "kernels/mamba/tiles.cuh"

namespace ftune::kernels::scan {
namespace {

// These index what each team calls its own: C, dy and S, or B, x and dS.
enum Role { kLater, kEarlier, kRoles };

template <typename S>
struct Stage {
  Tile<S, kSlice> values[kRoles];
  State<S> states[kRoles];
};

// A warp's work.
template <typename S, Role kRole>
class Keys {
 public:
  using Shared = Tile<S, S::kState>;

  __device__ Keys(const Chunk& chunk, int row, const Shared (&shared)[kRoles])
      : row_(row),
        has_state_(kRole == kLater ? !chunk.is_first() : !chunk.is_last()),
        other_(shared[1 - kRole]) {
#pragma unroll
    for (int n = 0; n < S::kStateBlocks; ++n) {
      own_[n] = shared[kRole].read(row_, n * kBlock);
#pragma unroll
      for (int k = 0; k < kChunkBlocks; ++k)
        other_.template multiply_add<true>(scores_[k], own_[n], k * kBlock, n * kBlock);
    }
#pragma unroll
    for (int k = 0; k < kChunkBlocks; ++k) {
#pragma unroll
      for (int i = 0; i < Block::kCount; ++i) {
        if (lead(k, i) == 0) own_scores_.halves[half_of(i)] = scores_[k].values[i];
      }
    }
    own_scores_ = across_quad(own_scores_);
  }

  __device__ bool has_state() const { return has_state_; }

  __device__ void start_head(const MambaBackward& job, const Steps& steps, int head) {
    skip_ = weight_at<typename S::T>(job.weights.skip, head);
    step_ = steps.by_row(kStep, row_);
    const ByRow decay = steps.by_row(kDecay, row_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own = decay.halves[half];
      reach_.halves[half] = power_of_two(kRole == kLater ? own : steps.whole_decay() - own);
    }
    through_state_ = skipped_ = {};
#pragma unroll
    for (int k = 0; k < kChunkBlocks; ++k) {
      pairs_[k] = {};
      if (kRole == kEarlier && meets(k)) mixing_[k] = narrow<S>(decayed(scores_[k], steps, k));
    }
  }

  __device__ void take_slice(const MambaBackward& job, const Chunk& chunk, const Stage<S>& stage,
                             int column) {
    const Tile<S, kSlice>& others = stage.values[1 - kRole];
    const Left<S> left = stage.values[kRole].read(row_, 0);
    const Block values = widen<S>(left);
    Block carried{};
    if (has_state_) {
      Block scaled = values;
      multiply(scaled, kRole == kLater ? reach_
                                       : ByRow{reach_.halves[0] * step_.halves[0],
                                               reach_.halves[1] * step_.halves[1]});
      const Left<S> rounded = narrow<S>(scaled);
#pragma unroll
      for (int n = 0; n < S::kStateBlocks; ++n) {
        stage.states[kRole].template multiply_add<true>(carried, own_[n], 0, n * kBlock);
        stage.states[kRole].multiply_add(sums_[n], rounded, 0, n * kBlock);
      }
    }
    // Blocks that the mask hides are cheaper to multiply than to branch around.
#pragma unroll
    for (int k = 0; k < kChunkBlocks; ++k)
      others.template multiply_add<true>(pairs_[k], left, k * kBlock, 0);
    multiply(carried, reach_);
    add_products(through_state_, values, carried);

    if constexpr (kRole == kEarlier) {
      Block dx{};
#pragma unroll
      for (int k = 0; k < kChunkBlocks; ++k) others.multiply_add(dx, mixing_[k], k * kBlock, 0);
      const Block dy = widen<S>(others.read(row_, 0));
      add_products(skipped_, values, dy);
      dx.update([&](float within, int i) {
        return (within + carried.values[i]) * step_(i) + skip_ * dy.values[i];
      });
      store_block<S>(job.convolved, chunk.keys(), row_, column, dx);
    }
  }

  __device__ void end_head(const MambaBackward& job, const Chunk& chunk, const Steps& steps,
                           int head) {
    ByRow within{};
#pragma unroll
    for (int k = 0; k < kChunkBlocks; ++k) {
      if (!meets(k)) continue;
      Block w = decayed(pairs_[k], steps, k);
      const ByColumn other_step = steps.by_column(kStep, k * kBlock);
      if (kRole == kLater) w.update([&](float value, int i) { return value * other_step(i); });
#pragma unroll
      for (int i = 0; i < Block::kCount; ++i) {
        if (lead(k, i) > 0) within.halves[half_of(i)] += w.values[i] * scores_[k].values[i];
      }
      if (kRole == kEarlier) multiply(w, step_);
      const Left<S> left = narrow<S>(w);
#pragma unroll
      for (int n = 0; n < S::kStateBlocks; ++n)
        other_.multiply_add(sums_[n], left, k * kBlock, n * kBlock);
    }

    within = across_quad(within);
    const ByRow through_state = across_quad(through_state_);
    const ByRow skipped = across_quad(skipped_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + strip_row(half);
      // Each of a quad's lanes writes one term.
      const int place = lane_index() % kQuad;
      if (row >= chunk.count() || (kRole == kLater && place > 0)) continue;
      const auto term = static_cast<Term>(kRole == kLater ? kAsLater : kWithin + place);
      float value = within.halves[half];
      if (term == kAsLater) value += through_state.halves[half];
      if (term == kOnward) value = through_state.halves[half];
      if (term == kOwn) value = skipped.halves[half] * own_scores_.halves[half];
      if (term == kSkipped) value = skipped.halves[half];
      *term_at(job, term, head, chunk.first + row) = value;
    }
  }

  __device__ void finish(const MambaBackward& job, const Chunk& chunk, int column) const {
#pragma unroll
    for (int n = 0; n < S::kStateBlocks; ++n)
      store_block<S>(job.convolved, chunk.keys(), row_, column + n * kBlock, sums_[n]);
  }

 private:
  static constexpr int kSign = kRole == kLater ? 1 : -1;

  // Whether block k of the chunk's keys has any that pair up with this warp's,
  __device__ bool meets(int k) const { return kSign * (row_ - k * kBlock) >= 0; }
  // and i − j for one of its values.
  __device__ int lead(int k, int value) const { return kSign * lead_of(row_, k * kBlock, value); }

  // `block` ∘ L
  __device__ Block decayed(Block block, const Steps& steps, int k) const {
    const ByRow own = steps.by_row(kDecay, row_);
    const ByColumn other = steps.by_column(kDecay, k * kBlock);
    block.update([&](float value, int i) {
      const float left =
          value * power_of_two(kRole == kLater ? own(i) - other(i) : other(i) - own(i));
      return lead(k, i) >= 0 ? left : 0;
    });
    return block;
  }

  __device__ static void add_products(ByRow& sums, const Block& a, const Block& b) {
#pragma unroll
    for (int i = 0; i < Block::kCount; ++i) sums.halves[half_of(i)] += a.values[i] * b.values[i];
  }

  __device__ static ByRow across_quad(const ByRow& parts) {
    return {lane_sum(parts.halves[0], kQuad), lane_sum(parts.halves[1], kQuad)};
  }

  int row_;
  bool has_state_;
  const Shared& other_;
  Left<S> own_[S::kStateBlocks];
  Block sums_[S::kStateBlocks] = {};  // dC or dB
  Block scores_[kChunkBlocks] = {};   // C·Bᵀ,
  ByRow own_scores_{};                // and its diagonal.

  // For the head at hand.
  Block pairs_[kChunkBlocks] = {};     // dy·xᵀ
  Left<S> mixing_[kChunkBlocks] = {};  // C·Bᵀ ∘ L
  ByRow reach_{};                      // The decay between each key and the state.
  ByRow step_{};
  ByRow through_state_{};
  ByRow skipped_{};
  float skip_ = 0;
};

template <typename S>
struct Gradients {
  static constexpr int kThreads = kRoles * kTeam;
  static constexpr int kBlocksTogether = 1;
  static constexpr unsigned kStages = S::kCopiesAhead ? 4 : 2;
  static_assert(kTeam == kStraddlingParts * kWarp);

  Tile<S, S::kState> shared[kRoles];
  Stage<S> stages[kStages];
  Steps steps[kStages];  // Heads take turns.

  __device__ void run(const MambaBackward& job) {
    const int group = blockIdx.x % job.sizes.groups;
    const Chunk chunk = find_chunk(job, blockIdx.x / job.sizes.groups);
    if (chunk.count() <= 0) return;
    const int warp = warp_index();
    const int role = warp / kChunkBlocks;
    const int row = warp % kChunkBlocks * kBlock;
    const int column =
        role == kLater ? column_of_c(job.sizes, group) : column_of_b(job.sizes, group);
    shared[role].fetch({job.convolved, chunk.keys(), column});
    S::Card::await_copies();
    __syncthreads();
    if (role == kLater) {
      run_as<kLater>(job, chunk, group, row, column);
    } else {
      run_as<kEarlier>(job, chunk, group, row, column);
    }
  }

  // The first team has less to multiply, so it also fetches the steps and sums S · dS.
  template <Role kRole>
  __device__ void run_as(const MambaBackward& job, const Chunk& chunk, int group, int row,
                         int column) {
    constexpr bool kIsLater = kRole == kLater;
    const MambaSizes& sizes = job.sizes;
    Keys<S, kRole> keys(chunk, row, shared);
    const bool sums_straddling = kIsLater && !chunk.is_first() && !chunk.is_last();
    float straddling = 0;
    Cursor ahead(sizes, group);
    Cursor cursor = ahead;
    typename Tile<S, kSlice>::Source values(kIsLater ? job.scanned : job.convolved,
                                            kIsLater ? chunk.rows() : chunk.keys(), ahead.column());
    typename State<S>::Source states(
        state_at<S>(job, !kIsLater, kIsLater ? chunk.first : chunk.first + kChunk, ahead.slice));
    stream_through<S, kThreads>(
        stages, sizes.group_slices(),
        [&](Stage<S>& stage) {
          stage.values[kRole].fetch(values);
          values.move_right();
          if (keys.has_state()) stage.states[kRole].fetch_next(states);
          if (kIsLater && ahead.starts_head())
            steps[ahead.head % kStages].template fetch<S, kTeam>(job, chunk, ahead.head);
          ahead.advance(sizes);
        },
        [&](const Stage<S>& stage) {
          if (row >= chunk.count()) return;
          const int head = cursor.head;
          if (cursor.starts_head()) keys.start_head(job, steps[head % kStages], head);
          if (sums_straddling) straddling += stage.states[kLater].overlap(stage.states[kEarlier]);
          keys.take_slice(job, chunk, stage, cursor.column());
          if (!cursor.advance(sizes)) return;
          keys.end_head(job, chunk, steps[head % kStages], head);
          if (!sums_straddling) return;
          const float part = lane_sum(straddling);
          if (lane_index() == 0)
            *term_at(job, kStraddling, head, chunk.first + row / kBlock) = part;
          straddling = 0;
        });
    keys.finish(job, chunk, column);
  }
};

}  // namespace

void find_gradients(const MambaBackward& job, int capability, Stream stream) {
  start_pass<Gradients>(job, capability, chunk_numbers(job) * job.sizes.groups, stream);
}

}  // namespace ftune::kernels::scan
