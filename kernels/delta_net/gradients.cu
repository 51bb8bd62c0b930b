// The gradients of gradients.cuh, on any card. A thread block takes one chunk of one key head, and
// has room for one step's tiles. Waiting for those is the bound.
#include "kernels/delta_net/gradients.cuh"

namespace ftune::kernels::scan::delta {
namespace {

constexpr int kFetchers = 2 * kWarpGroup;

template <typename S>
struct ChunkGradients {
  static constexpr int kThreads = kRoles * kWarpGroup;
  static constexpr int kBlocksTogether = 1;

  union {
    ByValue<S> by_value;
    ByKey<S> by_key;
    Written written;
  };
  GateSums<typename S::T> notes;

  __device__ void run(const DeltaNetBackward& job) {
    const DeltaSizes& sizes = job.sizes;
    const Chunk chunk = find_chunk(job, blockIdx.x / sizes.key_heads);
    if (chunk.count() <= 0) return;
    const int first_head = blockIdx.x % sizes.key_heads * sizes.group();
    const Heads heads(sizes, first_head);

    RoleSums<S> own(static_cast<Role>(threadIdx.x / kWarpGroup));
    for (int head = first_head; head < first_head + sizes.group(); ++head) {
      own.start_head();
#pragma unroll 1
      for (int half = 0; half < kHalves; ++half) {
        __syncthreads();
        if (threadIdx.x < kFetchers) fetch_by_value(job, chunk, head, half);
        await_tiles<S>();
        own.add_through_states(by_value, notes.gates, job, chunk,
                               Heads(sizes, head).value * kHalves + half);
      }
      __syncthreads();
      if (threadIdx.x < kFetchers) {
        by_key.queries.template fetch<kFetchers>(job.convolved, keys_of(chunk), heads.query, kHead);
        by_key.keys.template fetch<kFetchers>(job.convolved, keys_of(chunk), heads.key, kHead);
      }
      own.share_pairs(by_key, notes);
      await_tiles<S>();
      own.add_within_chunk(by_key, notes);
      __syncthreads();
      if (threadIdx.x < kWarp) notes.finish(job, chunk, head);
    }
    own.hand_over(written);
    __syncthreads();
    own.take_over(written);
    own.store(job, chunk, heads);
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
    by_value.state.template fetch<kFetchers>(job.states, rows_before(job, chunk, head, half), 0,
                                             kHead);
    by_value.state_gradient.template fetch<kFetchers>(job.state_gradients,
                                                      rows_after(job, chunk, head, half), 0, kHead);
    if (half == 0) notes.gates.template fetch<S, kFetchers>(job, chunk, head);
  }
};

}  // namespace

void find_gradients(const DeltaNetBackward& job, int capability, Stream stream) {
  if (is_hopper(capability)) return hopper_find_gradients(job, stream);
  start_pass<ChunkGradients>(job, capability, chunk_numbers(job) * job.sizes.key_heads, stream);
}

}  // namespace ftune::kernels::scan::delta
