// What a chunk needs that doesn't depend on the state: its gates, P and T of delta_net.cu.
//
// A thread block takes one chunk of one value head, and a warp 16 rows of the two products. Then a
// thread finds one row of T by substitution, in fp32. Memory latency is the bound.
#include "kernels/delta_net/tiles.cuh"

namespace ftune::kernels::scan::delta {
namespace {

template <typename S>
struct Preparation {
  using T = typename S::T;
  static constexpr int kThreads = kWarpGroup;
  static constexpr int kBlocksTogether = 4;

  struct Factors {
    typename S::Wide queries;
    typename S::Wide keys;
  };
  union {
    Factors factors;
    alignas(16) float system[kChunk][kChunk + 8];  // A, with its rows in different banks.
  };
  Gates<kDeltaGates> gates;

  __device__ void run(const DeltaNet& job) {
    const int head = blockIdx.x % job.sizes.value_heads;
    const Chunk chunk = find_chunk(job, blockIdx.x / job.sizes.value_heads);
    if (chunk.count() <= 0) return;
    const Heads heads(job.sizes, head);
    factors.queries.template fetch<kThreads>(job.convolved, keys_of(chunk), heads.query, kHead);
    factors.keys.template fetch<kThreads>(job.convolved, keys_of(chunk), heads.key, kHead);
    if (threadIdx.x < kWarp) find_gates(job, chunk, head);
    await_tiles<S>();

    auto pairs = product<S, As::transposed>(own_rows<kHead>(factors.queries), factors.keys);
    gates.decay_pairs(pairs, 0);
    store_strip<T>(job.scores, keys_of(chunk).after(own_strip()), head * kChunk, kChunk, pairs);

    pairs = product<S, As::transposed>(own_rows<kHead>(factors.keys), factors.keys);
    gates.decay_pairs(pairs, 1);
    multiply(pairs, gates.by_row(kBeta));
    __syncthreads();
#pragma unroll
    for (int i = 0; i < pairs.kCount; ++i)
      system[own_strip() + strip_row(half_of(i))][first_column() + column_of(i)] = pairs.values[i];
    __syncthreads();
    if (threadIdx.x < chunk.count()) invert(job, chunk, head);
  }

  // A lane takes two neighbouring tokens.
  __device__ void find_gates(const DeltaNet& job, const Chunk& chunk, int head) {
    const int first = 2 * lane_index();
    TokenGates own[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first + i < chunk.count())
        own[i] = gates_of<T>(job, row_of(job, chunk.first + first + i), head);
    }
    const float through = running_sum(own[0].log_alpha + own[1].log_alpha);
    const float earlier = __shfl_up_sync(kAllLanes, through, 1);
    const float before = first == 0 ? 0 : earlier;
    gates.values[kGamma][first] = before + own[0].log_alpha;
    gates.values[kGamma][first + 1] = before + own[0].log_alpha + own[1].log_alpha;
    __syncwarp();
    const float whole = gates.values[kGamma][chunk.count() - 1];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float gamma = gates.values[kGamma][first + i];
      const float values[kDeltaGates]{own[i].beta, __expf(gamma),    __expf(whole - gamma),
                                      gamma,       own[i].log_alpha, own[i].log_alpha_by_a};
      gates.values[kBeta][first + i] = own[i].beta;
      if (first + i >= chunk.count()) continue;
#pragma unroll
      for (int gate = 0; gate < kDeltaGates; ++gate)
        *gate_at(job, gate, head, chunk.first + first + i) = values[gate];
    }
  }

  // From T·(I + A) = I, last column first.
  __device__ void invert(const DeltaNet& job, const Chunk& chunk, int head) const {
    float row[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) row[j] = j == threadIdx.x ? 1 : 0;
#pragma unroll
    for (int m = kChunk - 1; m > 0; --m) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        if (j < m) row[j] -= row[m] * system[m][j];
      }
    }
#pragma unroll
    for (int j = 0; j < kChunk; j += kPack) {
      store<T>(job.inverses, chunk.first + threadIdx.x, head * kChunk + j,
               make_pack([&](int i) { return row[j + i]; }));
    }
  }
};

}  // namespace

void prepare_chunks(const DeltaNet& job, int capability, Stream stream) {
  start_pass<Preparation>(job, capability, chunk_numbers(job) * job.sizes.value_heads, stream);
}

}  // namespace ftune::kernels::scan::delta
