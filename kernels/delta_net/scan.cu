// The scans of scan.cuh, on any card. A thread block takes half a head through one segment, and
// each phase's tiles arrive during the other. Shared memory's bandwidth is the bound.
#include "kernels/delta_net/scan.cuh"

namespace ftune::kernels::scan::delta {
namespace {

// What a thread block takes.
struct Share {
  __device__ explicit Share(const DeltaSizes& sizes)
      : segment(blockIdx.x / (sizes.value_heads * kHalves)),
        head(blockIdx.x / kHalves % sizes.value_heads),
        half(blockIdx.x % kHalves),
        heads(sizes, head) {}

  // The first of this warp's 16, in a matrix whose heads are value heads.
  __device__ int column_in(int any_head) const {
    return any_head * kHead + half * kChunk + own_strip();
  }

  int segment;
  int head;
  int half;
  Heads heads;
};

// Writes a strip whose columns are tokens to 16 columns of `matrix`.
template <typename T>
__device__ void store_transposed(const Matrix& matrix, Rows tokens, int column,
                                 const Operand<kChunk>& strip) {
#pragma unroll
  for (int i = 0; i < kChunk / 4; ++i) {
    std::uint32_t word;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(word)
                 : "r"(strip.words[i]));
    const int token = i / 2 * 8 + strip_row(0);
    T* const to = element<T>(matrix, tokens.first + token, column + i % 2 * 8 + first_column());
    if (token < tokens.count) *reinterpret_cast<std::uint32_t*>(to) = word;
  }
}

template <typename S>
struct Scan : ScanTiles<S> {
  using T = typename S::T;
  static constexpr int kThreads = kWarpGroup;
  static constexpr int kBlocksTogether = 2;

  typename S::Square values;  // V or dO
  ScanGates gates[2];

  __device__ void fetch_queries(const DeltaNet& job, const Share& own, const Chunk& chunk) {
    this->queries.template fetch<kThreads>(job.convolved, keys_of(chunk), own.heads.query, kHead);
    this->scores.template fetch<kThreads>(job.scores, keys_of(chunk), own.head, kChunk);
  }

  __device__ void fetch_keys(const DeltaNet& job, const Share& own, const Chunk& chunk) {
    this->keys.template fetch<kThreads>(job.convolved, keys_of(chunk), own.heads.key, kHead);
    this->inverse.template fetch<kThreads>(job.inverses, keys_of(chunk), own.head, kChunk);
  }

  __device__ static void store_state(const Matrix& states, const DeltaSizes& sizes,
                                     const Share& own, int key, const Strip<kHead>& state) {
    const Rows rows{state_row(sizes, key, 0) + own.column_in(own.head), kStripRows};
    store_strip<T>(states, rows, 0, kHead, state);
  }
};

template <typename S>
struct ForwardScan : Scan<S> {
  using T = typename S::T;

  __device__ void run(const DeltaNet& job) {
    const Share own(job.sizes);
    const auto fetch_first_phase = [&](const Chunk& chunk, int stage) {
      this->fetch_keys(job, own, chunk);
      this->values.template fetch<kWarpGroup>(job.convolved, keys_of(chunk),
                                              own.heads.value * kHalves + own.half, kChunk);
      this->gates[stage].template fetch<S, kWarpGroup>(job, chunk, own.head);
    };
    Chunk chunk = first_chunk(job, own.segment);
    fetch_first_phase(chunk, 0);
    Strip<kHead> state{};
    for (int stage = 0; chunk.first < chunk.end; chunk = chunk.after(1), stage ^= 1) {
      const auto& gates = this->gates[stage];
      await_tiles<S>();
      this->fetch_queries(job, own, chunk);
      if (job.states.data != nullptr && !chunk.is_first())
        this->store_state(job.states, job.sizes, own, chunk.first, state);

      const Operand<kHead> before = round_to<T>(state);
      const auto updates = this->find_updates(state, before, this->values, gates, chunk);

      await_tiles<S>();
      if (!chunk.is_last()) fetch_first_phase(chunk.after(1), stage ^ 1);
      const int column = own.column_in(own.head);
      store_transposed<T>(job.scanned, keys_of(chunk), column,
                          this->find_output(before, updates, gates));
      if (job.updates.data != nullptr)
        store_transposed<T>(job.updates, keys_of(chunk), column, updates);
    }
    keep_last_state(job, own.segment, own.head, own.half, state);
  }
};

// It leaves Y in place of V.
template <typename S>
struct BackwardScan : Scan<S> {
  using T = typename S::T;

  __device__ void run(const DeltaNetBackward& job) {
    const Share own(job.sizes);
    const auto fetch_first_phase = [&](const Chunk& chunk, int stage) {
      this->fetch_queries(job, own, chunk);
      this->values.template fetch<kWarpGroup>(job.scanned, keys_of(chunk),
                                              own.head * kHalves + own.half, kChunk);
      this->gates[stage].template fetch<S, kWarpGroup>(job, chunk, own.head);
    };
    Chunk chunk = last_chunk(job, own.segment);
    fetch_first_phase(chunk, 0);
    Strip<kHead> state{};
    for (int stage = 0; chunk.first >= chunk.start; chunk = chunk.after(-1), stage ^= 1) {
      const auto& gates = this->gates[stage];
      await_tiles<S>();
      this->fetch_keys(job, own, chunk);
      if (!chunk.is_last())
        this->store_state(job.state_gradients, job.sizes, own, chunk.first + kChunk, state);

      const Operand<kHead> after = round_to<T>(state);
      const auto direct = this->back_through_output(state, this->values, gates, chunk);

      await_tiles<S>();
      if (!chunk.is_first()) fetch_first_phase(chunk.after(-1), stage ^ 1);
      store_transposed<T>(job.convolved, keys_of(chunk), own.column_in(own.heads.value),
                          this->back_through_updates(state, after, direct, gates));
    }
  }
};

int shares(const DeltaNet& job) { return job.segments * job.sizes.value_heads * kHalves; }

}  // namespace

void scan_forward(const DeltaNet& job, int capability, Stream stream) {
  if (is_hopper(capability)) return hopper_scan_forward(job, stream);
  start_pass<ForwardScan>(job, capability, shares(job), stream);
}

void scan_backward(const DeltaNetBackward& job, int capability, Stream stream) {
  if (is_hopper(capability)) return hopper_scan_backward(job, stream);
  start_pass<BackwardScan>(job, capability, shares(job), stream);
}

}  // namespace ftune::kernels::scan::delta
