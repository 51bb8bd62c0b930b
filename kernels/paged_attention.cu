// Paged attention: one new token for each sequence, over the paged KV cache.
//
//   S = Q·Kᵀ        Oᵀ = Vᵀ·Pᵀ        where the rows of Q are the queries that share a key head
//
// A thread block takes one span and one key head, and streams its pages through shared memory, from
// before the queries are computed. A warp takes eight queries and a page at a time: in a prompt
// that several sequences share, the warps have different queries, and otherwise different pages. A
// sum doesn't care in which order its columns come, so a lane takes eight neighbours of a key or a
// value. Warps, and then spans, are merged in a fixed order. Slots that no query sees are never
// read. Memory bandwidth is the bound.
#include <algorithm>

#include "kernels/kv_cache.hpp"
#include "kernels/overlap.cuh"
#include "kernels/recurrent/elements.cuh"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kQueries = 8;  // The most that a warp takes.
static_assert(kPageTokens == 16);

// Registers hold the sums of only so many of a head's columns. Wider heads take two thread blocks.
constexpr int summed_columns(int size) { return std::min(size, 256); }

// Finite, so that a lane that has seen nothing yet gets weights of 0 rather than NaN.
constexpr float kLowest = -3e38F;

__device__ float* partial_at(const PagedAttention& job, int64_t row, int head, int span) {
  return job.partials + ((row * job.most_spans_of_row + span) * job.heads + head) *
                            (job.head_size + kPartialExtras);
}

// Part of a softmax-weighted sum, for four columns. Weights are 2^(score − shift).
struct Partial {
  static constexpr int kColumns = 4;

  float shift = kLowest;
  float weight = 0;
  float4 sums{};

  // In memory, a head's `size` sums are followed by the shift and the weight, which they share.
  __device__ static Partial read(const float* head, int column, int size) {
    const float2 shared = *reinterpret_cast<const float2*>(head + size);
    return {shared.x, shared.y, *reinterpret_cast<const float4*>(head + column)};
  }

  __device__ void write(float* head, int column, int size) const {
    *reinterpret_cast<float4*>(head + column) = sums;
    if (column == 0) *reinterpret_cast<float2*>(head + size) = {shift, weight};
  }

  __device__ void merge(const Partial& other) {
    const float highest = fmaxf(shift, other.shift);
    const float own_share = power_of_two(shift - highest);
    const float other_share = power_of_two(other.shift - highest);
    const auto both = [&](float own, float others) {
      return own * own_share + others * other_share;
    };
    *this = {highest,
             both(weight, other.weight),
             {both(sums.x, other.sums.x), both(sums.y, other.sums.y), both(sums.z, other.sums.z),
              both(sums.w, other.sums.w)}};
  }
};

// One of a span's queries for a key head. They are numbered by row, and then by head.
struct Query {
  __device__ Query(const PagedAttention& job, const Span& span, int key_head, int number)
      : row(static_cast<int>(span.first_row) + number / job.group),
        head(key_head * job.group + number % job.group) {}

  int row;
  int head;
};

// One key head of a page, filled up with zeros. Packs are swizzled for the ways that they are read.
template <int kSize>
struct Page {
  static constexpr int kPacks = kSize / kPack;

  __device__ uint4& key(int slot, int pack) { return keys[slot][pack ^ (slot % 2 * 4)]; }
  __device__ uint4& value(int slot, int pack) { return values[slot][pack ^ (slot / 2 % 4 * 2)]; }

  uint4 keys[kPageTokens][kPacks];
  uint4 values[kPageTokens][kPacks];
};

// One warp's online softmax, for heads that are at most kSize wide. A lane has the scores of query
// `strip_row(0)`, and the sums of queries `first_column()` and the next.
template <typename Card, typename T, int kSize>
class RunningSums {
 public:
  __device__ RunningSums(const PagedAttention& job, const Query& query, int first_summed)
      : scale_(job.scale * std::numbers::log2e_v<float>), first_summed_(first_summed) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const int column = slice_pack(i) * kPack;
      const T* const own = element<T>(job.queries, query.row, query.head * job.head_size + column);
      query_[i] = column < job.head_size ? *reinterpret_cast<const uint4*>(own) : uint4{};
    }
  }

  // This lane's query sees slots `first` to `last` of the page, either of which may lie beyond it.
  __device__ void add_page(Page<kSize>& page, int first, int last) {
    Strip<kPageTokens> scores = score(page);
    scores.update([&](float score, int i) {
      const int index = first_column() + column_of(i);
      return index >= first && index <= last ? score * scale_ : -INFINITY;
    });
    mix(page, absorb(scores));
  }

  // Gives `write(query, column, partial)` what this lane has.
  template <typename Write>
  __device__ void finish(Write write) const {
    const float weight = lane_sum(weight_, kQuad);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Partial head{of_own_head(shift_, which), of_own_head(weight, which)};
#pragma unroll
      for (int i = 0; i < kBands * kPack; i += Partial::kColumns) {
        const float* const own = sums_ + 2 * i + which;
        write(first_column() + which, band_column(i / kPack) + i % kPack,
              {head.shift, head.weight, {own[0], own[2], own[4], own[6]}});
      }
    }
  }

 private:
  // A quad loads a slice of a key at once, and the eight quads a band of a value.
  static constexpr int kSlices = kSize / (kQuad * kPack);
  static constexpr int kBands = summed_columns(kSize) / (8 * kPack);

  __device__ static int slice_pack(int i) { return i * kQuad + lane_index() % kQuad; }
  __device__ static int band_column(int i) { return (i * 8 + strip_row(0)) * kPack; }

  __device__ static float of_own_head(float by_score_head, int which) {
    return __shfl_sync(kAllLanes, by_score_head, (first_column() + which) * kQuad);
  }

  // The strip's lower half is idle.
  __device__ Strip<kPageTokens> score(Page<kSize>& page) const {
    Strip<kPageTokens> scores{};
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const uint4& query = query_[i];
      const std::uint32_t left[] = {query.x, 0, query.y, 0, query.z, 0, query.w, 0};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 key = page.key(strip_row(half), slice_pack(i));
        const std::uint32_t right[] = {key.x, key.y, key.z, key.w};
        Card::template multiply_add<T>(scores.values + 4 * half, left, right);
        Card::template multiply_add<T>(scores.values + 4 * half, left + 4, right + 2);
      }
    }
    return scores;
  }

  // Turns scores into weights, and brings what was summed before to the same shift.
  __device__ Operand<kPageTokens> absorb(Strip<kPageTokens> scores) {
    float highest = shift_;
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      if (half_of(i) == 0) highest = fmaxf(highest, scores.values[i]);
    }
    highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 2));
    const float share = power_of_two(shift_ - highest);
    const float shares[] = {of_own_head(share, 0), of_own_head(share, 1)};
#pragma unroll
    for (int i = 0; i < 2 * kBands * kPack; ++i) sums_[i] *= shares[i % 2];
    shift_ = highest;
    weight_ *= share;
    scores.update([&](float score, int i) {
      const float weight = half_of(i) == 0 ? power_of_two(score - highest) : 0;
      weight_ += weight;
      return weight;
    });
    return round_to<T>(scores);
  }

  // A word of a value has two columns of one key, and mma.sync wants two keys of one column.
  __device__ void mix(Page<kSize>& page, const Operand<kPageTokens>& weights) {
    constexpr unsigned kLowHalves = 0x5410;
    constexpr unsigned kHighHalves = 0x7632;
    const std::uint32_t right[] = {weights.words[0], weights.words[2]};
    uint4 values[4][kBands];
#pragma unroll
    for (int key = 0; key < 4; ++key) {
#pragma unroll
      for (int i = 0; i < kBands; ++i)
        values[key][i] = page.value(first_column() + key % 2 + key / 2 * 8,
                                    (first_summed_ + band_column(i)) / kPack);
    }
#pragma unroll
    for (int i = 0; i < kBands * 4; ++i) {
      const auto word = [&](int key) {
        const uint4& pack = values[key][i / 4];
        const std::uint32_t words[] = {pack.x, pack.y, pack.z, pack.w};
        return words[i % 4];
      };
      const std::uint32_t left[] = {
          __byte_perm(word(0), word(1), kLowHalves), __byte_perm(word(0), word(1), kHighHalves),
          __byte_perm(word(2), word(3), kLowHalves), __byte_perm(word(2), word(3), kHighHalves)};
      Card::template multiply_add<T>(sums_ + 4 * i, left, right);
    }
  }

  float scale_;
  int first_summed_;
  uint4 query_[kSlices];
  float shift_ = kLowest;
  float weight_ = 0;  // Over this lane's keys only.
  float sums_[2 * kBands * kPack] = {};
};

// A ring of stages, each of a few pages; and then the warps' results.
template <typename Card, int kSize>
union Memory {
  static constexpr int kPages = std::min<int>(kWarps, (32 << 10) / sizeof(Page<kSize>));

  Page<kSize> stages[Card::kStages][kPages];
  float by_warp[kWarps][kQueries][summed_columns(kSize) + kPartialExtras];
};

// The slots of a span that a row's query sees.
struct Visible {
  __device__ Visible(const PagedAttention& job, const Span& span, int64_t row) {
    const auto start = static_cast<int>(job.paged.starts[row]);
    position = start + static_cast<int>(job.paged.positions[row]);
    first = max(max(static_cast<int>(span.first), start), position - job.window + 1);
    last = min(static_cast<int>(span.last), position);
  }

  int position;
  int first;
  int last;  // The same for all rows of a span, which ends before any of their positions.
};

// Copies, stage by stage, the pages that any of a span's rows sees.
template <typename Card, typename T, int kSize>
class Fetcher {
 public:
  static constexpr int kPages = Memory<Card, kSize>::kPages;

  __device__ Fetcher(const PagedAttention& job, const Span& span, int key_head)
      : job_(job),
        table_(job.paged.table + span.first_row * job.paged.table_stride),
        first_column_(key_head * job.head_size),
        seen_(job, span, span.first_row + min(int64_t{lane_index()}, span.rows - 1)) {
    for (int distance = 1; distance < kWarp; distance *= 2)
      seen_.first = min(seen_.first, __shfl_xor_sync(kAllLanes, seen_.first, distance));
  }

  __device__ int first_page() const { return seen_.first / kPageTokens; }
  __device__ bool has(int page) const { return max(seen_.first, page * kPageTokens) <= seen_.last; }

  // Even past the last page it makes a group of copies, so that they can be counted.
  __device__ void fetch(Page<kSize> (&stage)[kPages]) {
    const int next = first_page() + fetched_;
    // Each lane looks up one of the coming pages, so that the loop seldom waits for the table.
    if (fetched_ % kWarp == 0)
      looked_up_ = has(next + lane_index()) ? table_[next + lane_index()] : 0;
    if ((next + kPages) * kPageTokens > seen_.position) await_earlier_kernels();
#pragma unroll
    for (int i = 0; i < kPages; ++i, ++fetched_) {
      if (has(next + i))
        copy(stage[i], __shfl_sync(kAllLanes, looked_up_, fetched_), (next + i) * kPageTokens);
    }
    Card::end_group();
  }

 private:
  __device__ void copy(Page<kSize>& into, int64_t page, int start) const {
    constexpr int kPacks = Page<kSize>::kPacks;
    const int pack = threadIdx.x % kPacks;
#pragma unroll
    for (int skipped = 0; skipped < kPageTokens; skipped += kThreads / kPacks) {
      const int slot = skipped + threadIdx.x / kPacks;
      const bool present = pack * kPack < job_.head_size && start + slot >= seen_.first &&
                           start + slot <= seen_.last;
      const auto from = [&](const Matrix& cache) {
        return element<T>(cache, page * kPageTokens + slot, first_column_ + pack * kPack);
      };
      Card::stream(&into.key(slot, pack), from(job_.paged.keys), present);
      Card::stream(&into.value(slot, pack), from(job_.paged.values), present);
    }
  }

  const PagedAttention& job_;
  const int64_t* table_;
  int first_column_;
  Visible seen_;
  int fetched_ = 0;
  int looked_up_ = 0;
};

// For `count` of the span's queries, which are no more than its warps can take.
template <typename Card, typename T, int kSize>
__device__ void attend_to_span(const PagedAttention& job, const Span& span, int first, int count) {
  constexpr int kSummed = summed_columns(kSize);
  constexpr int kParts = kSize / kSummed;
  constexpr int kPages = Memory<Card, kSize>::kPages;
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Memory<Card, kSize>*>(shared);
  auto& by_warp = memory.by_warp;
  const int key_head = blockIdx.x / kParts;
  const int first_summed = blockIdx.x % kParts * kSummed;
  const int warp = threadIdx.x / kWarp;
  const int sharers =
      kWarps / static_cast<int>(divide_up(count, kQueries));  // Of the same queries.
  const int own = warp / sharers * kQueries;
  const Query query(job, span, key_head, first + min(own + strip_row(0), count - 1));
  const Visible visible(job, span, query.row);

  Fetcher<Card, T, kSize> fetcher(job, span, key_head);
  if (first > 0) __syncthreads();
#pragma unroll 1
  for (auto& stage : memory.stages) fetcher.fetch(stage);
  await_earlier_kernels();
  RunningSums<Card, T, kSize> sums(job, query, first_summed);
  for (int page = fetcher.first_page(), turn = 0; fetcher.has(page); page += kPages, ++turn) {
    auto& stage = memory.stages[turn % Card::kStages];
    Card::template await_groups<Card::kStages - 1>();
    __syncthreads();
    for (int i = warp % sharers; i < kPages && own < count && fetcher.has(page + i); i += sharers) {
      const int start = (page + i) * kPageTokens;
      sums.add_page(stage[i], visible.first - start, visible.last - start);
    }
    __syncthreads();
    fetcher.fetch(stage);
  }

  sums.finish([&](int number, int column, const Partial& partial) {
    partial.write(by_warp[warp][number], column, kSummed);
  });
  __syncthreads();
  for (int i = threadIdx.x * Partial::kColumns; i < count * kSummed;
       i += kThreads * Partial::kColumns) {
    const int number = i / kSummed;
    const int column = i % kSummed;
    if (first_summed + column >= job.head_size) continue;
    Partial whole;
    for (int sharer = 0; sharer < sharers; ++sharer) {
      whole.merge(Partial::read(by_warp[number / kQueries * sharers + sharer][number % kQueries],
                                column, kSummed));
    }
    const Query its(job, span, key_head, first + number);
    whole.write(partial_at(job, its.row, its.head, static_cast<int>(span.number)),
                first_summed + column, job.head_size);
  }
}

template <typename Card, typename T, int kSize>
__global__ void __launch_bounds__(kThreads)
    span_kernel(const __grid_constant__ PagedAttention job) {
  if constexpr (kCompiledCapability >= Card::kCapability) {
    admit_next_kernel();
    const Span span = job.spans[blockIdx.y];
    const int queries = static_cast<int>(span.rows) * job.group;
    for (int first = 0; first < queries; first += kWarps * kQueries)
      attend_to_span<Card, T, kSize>(job, span, first, min(queries - first, kWarps * kQueries));
    if (blockIdx.y == 0) await_earlier_kernels();  // Or with no span, it could end before them.
  } else {
    __trap();
  }
}

// A thread takes four columns of a head. A row without spans gets zeros.
template <typename T>
__global__ void __launch_bounds__(kThreads) merge_spans_kernel(const PagedAttention job) {
  constexpr int kInFlight = 6;
  admit_next_kernel();
  const int row = blockIdx.y;
  const int place = (blockIdx.x * kThreads + threadIdx.x) * Partial::kColumns;
  const int head = place / job.head_size;
  if (head >= job.heads) return;
  const auto spans = static_cast<int>(job.spans_of_row[row]);
  Partial whole;
  if (job.sinks.data != nullptr)
    whole = {float{*element<T>(job.sinks, 0, head)} * std::numbers::log2e_v<float>, 1};
  await_earlier_kernels();

  for (int first = 0; first < spans; first += kInFlight) {
    Partial parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < spans)
        parts[i] = Partial::read(partial_at(job, row, head, first + i), place % job.head_size,
                                 job.head_size);
    }
#pragma unroll
    for (const Partial& part : parts) whole.merge(part);
  }
  const float inverse = spans > 0 ? 1 / whole.weight : 0;
  const float sums[] = {whole.sums.x, whole.sums.y, whole.sums.z, whole.sums.w};
  scan::Few<T, Partial::kColumns>::store(job.output, row, place,
                                         [&](int i) { return sums[i] * inverse; });
}

template <typename Card, typename T>
void start_attending(const PagedAttention& job, Stream stream) {
  const dim3 blocks(
      job.heads / job.group * divide_up(job.head_size, summed_columns(kWidestPagedHead)),
      job.span_count);
  const auto start = [&]<int kSize> {
    constexpr int kBytes = sizeof(Memory<Card, kSize>);
    const auto kernel = span_kernel<Card, T, kSize>;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
    start_overlapping(kernel, {blocks, kThreads, kBytes}, stream, job);
  };
  if (job.head_size <= 64) {
    start.template operator()<64>();
  } else if (job.head_size <= 128) {
    start.template operator()<128>();
  } else if (job.head_size <= 256) {
    start.template operator()<256>();
  } else {
    start.template operator()<kWidestPagedHead>();
  }
  const dim3 merging(divide_up(job.queries.columns, kThreads * Partial::kColumns),
                     job.queries.rows);
  start_overlapping(merge_spans_kernel<T>, {merging, kThreads}, stream, job);
  check_launch("paged_attention");
}

}  // namespace

void paged_attention(const PagedAttention& job, int capability, Stream stream) {
  if (job.queries.type == Type::bf16) {
    start_attending<Ampere, __nv_bfloat16>(job, stream);
  } else if (capability >= Ampere::kCapability) {
    start_attending<Ampere, __half>(job, stream);
  } else {
    start_attending<Turing, __half>(job, stream);
  }
}

}  // namespace ftune::kernels
