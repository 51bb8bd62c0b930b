// What a chunk needs that doesn't depend on the state: its gates, P and T of delta_net.cu.
//
// A thread block takes one chunk of one key head, for up to four of its value heads, and a warp 16
// rows of each matrix. T is found in blocks of 16 × 16: those on the diagonal by substitution in
// fp32, and the rest by products of numbers that are split into two of 16 bits. Memory latency is
// the bound.
#include "kernels/delta_net/tiles.cuh"

namespace ftune::kernels::scan::delta {
namespace {

constexpr int kHeadsAtOnce = kStrips;  // A warp finds each one's gates.
constexpr int kBlock = kStripRows;
using Block = Strip<kBlock>;
using PairGates = Gates<kGamma + 1>;

// A strip rounded to 16 bits, and what the rounding lost.
template <typename T, int kColumns>
struct Split {
  __device__ explicit Split(Strip<kColumns> strip) : high(round_to<T>(strip)) {
    const Strip<kColumns> kept = widen<T>(high);
    strip.update([&](float value, int i) { return value - kept.values[i]; });
    low = round_to<T>(strip);
  }

  Operand<kColumns> high;
  Operand<kColumns> low;
};

// −A, with the inverses of I + A's diagonal blocks in place of those.
template <typename S>
class System {
 public:
  using T = typename S::T;

  __device__ void write(Strip<kChunk> negated) {
    auto& block = diagonal_[own_strip() / kBlock];
    const auto in_block = [&](int i) -> float& {
      return block[strip_row(half_of(i))][first_column() + column_of(i % Block::kCount)];
    };
    const auto on_diagonal = [](int i) { return i / Block::kCount * kBlock == own_strip(); };
    negated.update(
        [&](float value, int i) { return on_diagonal(i) ? in_block(i) = value : value; });
    __syncwarp();
    invert(block);
    __syncwarp();
    negated.update([&](float value, int i) { return on_diagonal(i) ? in_block(i) : value; });
    const Split<T, kChunk> split(negated);
    high_.write(own_strip(), split.high);
    low_.write(own_strip(), split.low);
  }

  // This warp's rows of T. From T = I − T·A, last columns first.
  __device__ Strip<kChunk> solve() const {
    Block blocks[kStrips]{};
#pragma unroll
    for (int m = kStrips - 1; m >= 0; --m) {
      if (m * kBlock > own_strip()) continue;
      if (m * kBlock == own_strip()) {
        blocks[m].update([&](float, int i) {
          return diagonal_[m][strip_row(half_of(i))][first_column() + column_of(i)];
        });
      } else {
        const Split<T, kBlock> rest(blocks[m]);
        blocks[m] = {};
        add_block_product(blocks[m], rest, m, m);
      }
      const Split<T, kBlock> found(blocks[m]);
#pragma unroll
      for (int j = 0; j < kStrips; ++j) {
        if (j < m) add_block_product(blocks[j], found, m, j);
      }
    }
    Strip<kChunk> rows{};
    rows.update([&](float, int i) { return blocks[i / Block::kCount].values[i % Block::kCount]; });
    return rows;
  }

 private:
  using Diagonal = float[kBlock][kBlock + 4];  // With its rows in different banks.

  // The same rule for single numbers. A lane takes a row.
  __device__ static void invert(Diagonal& block) {
    const int own = lane_index() % kBlock;
    float row[kBlock];
#pragma unroll
    for (int j = 0; j < kBlock; ++j) row[j] = j == own ? 1 : 0;
#pragma unroll
    for (int m = kBlock - 1; m > 0; --m) {
#pragma unroll
      for (int j = 0; j < kBlock; ++j) {
        if (j < m) row[j] += row[m] * block[m][j];
      }
    }
    __syncwarp();
    if (lane_index() >= kBlock) return;
#pragma unroll
    for (int j = 0; j < kBlock; ++j) block[own][j] = row[j];
  }

  // sums += left · block (m, j)
  __device__ void add_block_product(Block& sums, const Split<T, kBlock>& left, int m, int j) const {
    const auto read = [&](const typename S::Square& tile) {
      return tile.template read<true>(m * kBlock, j * kBlock, lane_index() % 16, lane_index() / 16);
    };
    const auto add = [&](const Operand<kBlock>& a, const Operand<kBlock>& b) {
      S::Card::template multiply_add<T>(sums.values, a.words, b.words);
      S::Card::template multiply_add<T>(sums.values + 4, a.words, b.words + 2);
    };
    const Operand<kBlock> high = read(high_);
    add(left.low, high);
    add(left.high, read(low_));
    add(left.high, high);
  }

  typename S::Square high_;
  typename S::Square low_;
  alignas(16) Diagonal diagonal_[kStrips];
};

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
    System<S> system;
  };
  PairGates gates_by_head[kHeadsAtOnce];

  __device__ void run(const DeltaNet& job) {
    const DeltaSizes& sizes = job.sizes;
    const Chunk chunk = find_chunk(job, blockIdx.x / sizes.key_heads);
    if (chunk.count() <= 0) return;
    const int skipped = blockIdx.y * kHeadsAtOnce;
    const int first_head = blockIdx.x % sizes.key_heads * sizes.group() + skipped;
    const int count = min(sizes.group() - skipped, kHeadsAtOnce);
    const Heads heads(sizes, first_head);
    factors.queries.template fetch<kThreads>(job.convolved, keys_of(chunk), heads.query, kHead);
    factors.keys.template fetch<kThreads>(job.convolved, keys_of(chunk), heads.key, kHead);
    if (const int warp = threadIdx.x / kWarp; warp < count)
      find_gates(gates_by_head[warp], job, chunk, first_head + warp);
    await_tiles<S>();

    const Rows rows = keys_of(chunk).after(own_strip());
    auto dots = product<S, As::transposed>(own_rows<kHead>(factors.queries), factors.keys);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      Strip<kChunk> pairs = dots;
      gates_by_head[i].decay_pairs(pairs, 0);
      store_strip<T>(job.scores, rows, (first_head + i) * kChunk, kChunk, pairs);
    }

    dots = product<S, As::transposed>(own_rows<kHead>(factors.keys), factors.keys);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const ByRow beta = gates_by_head[i].by_row(kBeta);
      Strip<kChunk> pairs = dots;
      gates_by_head[i].decay_pairs(pairs, 1);
      multiply(pairs, {-beta.halves[0], -beta.halves[1]});
      __syncthreads();
      system.write(pairs);
      __syncthreads();
      store_strip<T>(job.inverses, rows, (first_head + i) * kChunk, kChunk, system.solve());
    }
  }

  // A lane takes two neighbouring tokens.
  __device__ static void find_gates(PairGates& gates, const DeltaNet& job, const Chunk& chunk,
                                    int head) {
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
};

}  // namespace

void prepare_chunks(const DeltaNet& job, int capability, Stream stream) {
  const dim3 blocks(chunk_numbers(job) * job.sizes.key_heads,
                    divide_up(job.sizes.group(), kHeadsAtOnce));
  start_pass<Preparation>(job, capability, blocks, stream);
}

}  // namespace ftune::kernels::scan::delta
