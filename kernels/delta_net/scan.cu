// From chunk to chunk: U, O and the next S of delta_net.cu, and backwards, with dS the gradient of
// the state after the chunk:
//
//   Y = Tᵀ·(Pᵀ·dO + exp(γ − γᵢ)·K·dS)                  which is U's whole gradient
//   the dS before = exp(γ)·dS + Qᵀ·exp(γᵢ)·dO − Kᵀ·exp(γᵢ)·β·Y
//
// No value column depends on another. So all is transposed: a warp keeps 16 rows of Sᵀ in
// registers, in fp32, and every product has the warp's own strip on the left and a shared tile on
// the right. A thread block takes half a head through one segment. A chunk has two phases that read
// different tiles, and each phase's arrive during the other. Shared memory's bandwidth is the
// bound.
#include "kernels/delta_net/tiles.cuh"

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
struct ScanTiles {
  using T = typename S::T;
  static constexpr int kThreads = kWarpGroup;
  static constexpr int kBlocksTogether = 2;

  typename S::Wide queries;
  typename S::Square scores;
  typename S::Wide keys;
  typename S::Square inverse;
  typename S::Square values;  // V or dO
  Gates<kGamma> gates[2];

  __device__ void fetch_queries(const DeltaNet& job, const Share& own, const Chunk& chunk) {
    queries.template fetch<kThreads>(job.convolved, keys_of(chunk), own.heads.query, kHead);
    scores.template fetch<kThreads>(job.scores, keys_of(chunk), own.head, kChunk);
  }

  __device__ void fetch_keys(const DeltaNet& job, const Share& own, const Chunk& chunk) {
    keys.template fetch<kThreads>(job.convolved, keys_of(chunk), own.heads.key, kHead);
    inverse.template fetch<kThreads>(job.inverses, keys_of(chunk), own.head, kChunk);
  }

  __device__ static void store_state(const Matrix& states, const DeltaSizes& sizes,
                                     const Share& own, int key, const Strip<kHead>& state) {
    const Rows rows{state_row(sizes, key, 0) + own.column_in(own.head), kStripRows};
    store_strip<T>(states, rows, 0, kHead, state);
  }
};

template <typename S>
struct ForwardScan : ScanTiles<S> {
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
      const ByColumn from_start = gates.by_column(kFromStart);
      await_tiles<S>();
      this->fetch_queries(job, own, chunk);
      if (job.states.data != nullptr && !chunk.is_first())
        this->store_state(job.states, job.sizes, own, chunk.first, state);

      const Operand<kHead> before = round_to<T>(state);
      Strip<kChunk> error = product<S, As::transposed>(before, this->keys);
      const Strip<kChunk> wanted = widen<T>(own_columns(this->values));
      error.update([&](float recalled, int i) {
        return gates.by_column(kBeta)(i) * (wanted.values[i] - from_start(i) * recalled);
      });
      const auto exact_updates =
          product<S, As::lower_transposed>(round_to<T>(error), this->inverse);
      const Operand<kChunk> updates = round_to<T>(exact_updates);
      const float kept = gates.whole_decay(chunk);
      multiply(state, {kept, kept});
      add_product<S, As::plain>(state, round_to<T>(scaled(exact_updates, gates.by_column(kToEnd))),
                                this->keys);

      await_tiles<S>();
      if (!chunk.is_last()) fetch_first_phase(chunk.after(1), stage ^ 1);
      Strip<kChunk> output = scaled(product<S, As::transposed>(before, this->queries), from_start);
      add_product<S, As::lower_transposed>(output, updates, this->scores);
      const int column = own.column_in(own.head);
      store_transposed<T>(job.scanned, keys_of(chunk), column, round_to<T>(output));
      if (job.updates.data != nullptr)
        store_transposed<T>(job.updates, keys_of(chunk), column, updates);
    }
    if (job.recurrent_states.data == nullptr) return;
    float* const rows = recurrent_state(job, own.segment, own.head) + own.column_in(0) * kHead;
#pragma unroll
    for (int i = 0; i < state.kCount; ++i)
      rows[strip_row(half_of(i)) * kHead + first_column() + column_of(i)] = state.values[i];
  }
};

// It leaves Y in place of V.
template <typename S>
struct BackwardScan : ScanTiles<S> {
  using T = typename S::T;

  __device__ void run(const DeltaNetBackward& job) {
    const Share own(job.sizes);
    const auto fetch_first_phase = [&](const Chunk& chunk, int stage) {
      this->fetch_queries(job, own, chunk);
      this->values.template fetch<kWarpGroup>(job.scanned, keys_of(chunk),
                                              own.head * kHalves + own.half, kChunk);
      this->gates[stage].template fetch<S, kWarpGroup>(job, chunk, own.head);
    };
    Chunk chunk = first_chunk(job, own.segment);
    chunk = chunk.after((chunk.end - chunk.start - 1) / kChunk);
    fetch_first_phase(chunk, 0);
    Strip<kHead> state{};
    for (int stage = 0; chunk.first >= chunk.start; chunk = chunk.after(-1), stage ^= 1) {
      const auto& gates = this->gates[stage];
      const ByColumn from_start = gates.by_column(kFromStart);
      await_tiles<S>();
      this->fetch_keys(job, own, chunk);
      if (!chunk.is_last())
        this->store_state(job.state_gradients, job.sizes, own, chunk.first + kChunk, state);

      const Operand<kHead> after = round_to<T>(state);
      const Operand<kChunk> of_output = own_columns(this->values);
      const float kept = gates.whole_decay(chunk);
      multiply(state, {kept, kept});
      add_product<S, As::plain>(state, round_to<T>(scaled(widen<T>(of_output), from_start)),
                                this->queries);
      Strip<kChunk> direct = product<S, As::lower>(of_output, this->scores);

      await_tiles<S>();
      if (!chunk.is_first()) fetch_first_phase(chunk.after(-1), stage ^ 1);
      const Strip<kChunk> onward = product<S, As::transposed>(after, this->keys);
      direct.update([&](float value, int i) {
        return value + gates.by_column(kToEnd)(i) * onward.values[i];
      });
      Strip<kChunk> whole = product<S, As::lower>(round_to<T>(direct), this->inverse);
      store_transposed<T>(job.convolved, keys_of(chunk), own.column_in(own.heads.value),
                          round_to<T>(whole));
      whole.update(
          [&](float value, int i) { return -value * gates.by_column(kBeta)(i) * from_start(i); });
      add_product<S, As::plain>(state, round_to<T>(whole), this->keys);
    }
  }
};

int shares(const DeltaNet& job) { return job.segments * job.sizes.value_heads * kHalves; }

}  // namespace

void scan_forward(const DeltaNet& job, int capability, Stream stream) {
  start_pass<ForwardScan>(job, capability, shares(job), stream);
}

void scan_backward(const DeltaNetBackward& job, int capability, Stream stream) {
  start_pass<BackwardScan>(job, capability, shares(job), stream);
}

}  // namespace ftune::kernels::scan::delta
