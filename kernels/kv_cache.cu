// Paged attention: one new token for each sequence, over the paged KV cache.
//
//   S = Q·Kᵀ        Oᵀ = Vᵀ·Pᵀ        where the rows of Q are the heads that share a key head
//
// A thread block takes one span of a sequence's slots and one key head, and each warp a page at a
// time. Keys and values go from memory straight into the operands of mma.sync: a sum doesn't care
// in which order its columns come, so a lane takes eight neighbours. Warps, and then spans, are
// merged in a fixed order that depends on that sequence alone. Slots that a query doesn't see are
// never read. Bandwidth is the bound: the L2 cache's for a shared prompt, memory's for the rest.
#include <algorithm>

#include "kernels/kv_cache.hpp"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kHeads = 8;  // The most that a thread block takes.
static_assert(kPageTokens == 16);

// Registers hold the sums of only so many of a head's columns. Wider heads take two thread blocks.
constexpr int summed_columns(int size) { return std::min(size, 256); }

// Finite, so that a lane that has seen nothing yet gets weights of 0 rather than NaN.
constexpr float kLowest = -3e38F;

template <typename T>
__global__ void store_kernel(const StoreInKvCache job) {
  const PagedKv& paged = job.paged;
  const int64_t row = blockIdx.x;
  const int64_t column = int64_t{blockIdx.y} * kThreads + threadIdx.x;
  if (column >= job.keys.columns) return;
  const int64_t index = paged.starts[row] + paged.positions[row];
  const int64_t page = paged.table[row * paged.table_stride + index / kPageTokens];
  const int64_t slot = page * kPageTokens + index % kPageTokens;
  *element<T>(paged.keys, slot, column) = *element<T>(job.keys, row, column);
  *element<T>(paged.values, slot, column) = *element<T>(job.values, row, column);
}

// The first and the last of a sequence's slots that its query sees.
struct Visible {
  __device__ Visible(const PagedAttention& job, int row) {
    const auto start = static_cast<int>(job.paged.starts[row]);
    last = start + static_cast<int>(job.paged.positions[row]);
    first = max(start, last - job.window + 1);
  }

  int first;
  int last;
};

__device__ float* partial_at(const PagedAttention& job, int64_t row, int head, int span) {
  return job.partials +
         ((row * job.heads + head) * job.spans + span) * (job.head_size + kPartialExtras);
}

// Part of a softmax-weighted sum, for one column. Weights are 2^(score − shift).
struct Partial {
  float shift = kLowest;
  float weight = 0;
  float sum = 0;

  // In memory, a head's `size` sums are followed by the shift and the weight, which they share.
  __device__ static Partial read(const float* head, int column, int size) {
    return {head[size], head[size + 1], head[column]};
  }

  __device__ void write(float* head, int column, int size) const {
    head[column] = sum;
    if (column > 0) return;
    head[size] = shift;
    head[size + 1] = weight;
  }

  __device__ void merge(const Partial& other) {
    const float highest = fmaxf(shift, other.shift);
    const float own_share = exp2f(shift - highest);
    const float other_share = exp2f(other.shift - highest);
    *this = {highest, weight * own_share + other.weight * other_share,
             sum * own_share + other.sum * other_share};
  }
};

// One warp's online softmax, for heads that are at most kSize wide. A lane has the scores of head
// `strip_row(0)`, and the sums of heads `first_column()` and the next.
template <typename Card, typename T, int kSize>
class RunningSums {
 public:
  __device__ RunningSums(const PagedAttention& job, int row, int head, int key_head,
                         int first_summed)
      : job_(job), key_head_(key_head), first_summed_(first_summed) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const bool inside = slice_column(i) < job.head_size;
      query_[i] = inside ? pack_at(job.queries, row, head, slice_column(i)) : uint4{};
    }
  }

  // Slots `first` to `last` of the page, either of which may lie beyond it.
  __device__ void add_page(int64_t page, int first, int last) {
    const auto slot = [&](int index) { return page * kPageTokens + min(max(index, first), last); };
    const auto own_index = [](int i) { return first_column() + i % 2 + i / 2 * 8; };
    uint4 keys[2][kSlices];
    uint4 values[4][kBands];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        keys[half][i] = pack_at(job_.paged.keys, slot(strip_row(half)), key_head_, slice_column(i));
      }
    }
#pragma unroll
    for (int key = 0; key < 4; ++key) {
#pragma unroll
      for (int i = 0; i < kBands; ++i) {
        values[key][i] = pack_at(job_.paged.values, slot(own_index(key)), key_head_,
                                 first_summed_ + band_column(i));
      }
    }

    Strip<kPageTokens> scores = score(keys);
    scores.update([&](float score, int i) {
      const int index = first_column() + column_of(i);
      const float scale = job_.scale * std::numbers::log2e_v<float>;
      return index >= first && index <= last ? score * scale : -INFINITY;
    });
    mix(values, absorb(scores));
  }

  // Gives `write(head, column, partial)` what this lane has.
  template <typename Write>
  __device__ void finish(Write write) const {
    const float weight = lane_sum(weight_, kQuad);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Partial head{of_own_head(shift_, which), of_own_head(weight, which)};
#pragma unroll
      for (int i = 0; i < kBands * kPack; ++i) {
        write(first_column() + which, band_column(i / kPack) + i % kPack,
              {head.shift, head.weight, sums_[2 * i + which]});
      }
    }
  }

 private:
  // A quad loads a slice of a key at once, and the eight quads a band of a value.
  static constexpr int kSlices = kSize / (kQuad * kPack);
  static constexpr int kBands = summed_columns(kSize) / (8 * kPack);

  __device__ static int slice_column(int i) { return (i * kQuad + lane_index() % kQuad) * kPack; }
  __device__ static int band_column(int i) { return (i * 8 + strip_row(0)) * kPack; }

  __device__ static float of_own_head(float by_score_head, int which) {
    return __shfl_sync(kAllLanes, by_score_head, (first_column() + which) * kQuad);
  }

  // Past the end of the head, it is the last pack again.
  __device__ uint4 pack_at(const Matrix& matrix, int64_t row, int head, int column) const {
    const int size = job_.head_size;
    return __ldg(reinterpret_cast<const uint4*>(
        element<T>(matrix, row, head * size + min(column, size - kPack))));
  }

  // The strip's lower half is idle.
  __device__ Strip<kPageTokens> score(const uint4 (&keys)[2][kSlices]) const {
    Strip<kPageTokens> scores{};
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const uint4& query = query_[i];
      const std::uint32_t left[] = {query.x, 0, query.y, 0, query.z, 0, query.w, 0};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4& key = keys[half][i];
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
  __device__ void mix(const uint4 (&values)[4][kBands], const Operand<kPageTokens>& weights) {
    constexpr unsigned kLowHalves = 0x5410;
    constexpr unsigned kHighHalves = 0x7632;
    const std::uint32_t right[] = {weights.words[0], weights.words[2]};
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

  const PagedAttention& job_;
  int key_head_;
  int first_summed_;
  uint4 query_[kSlices];
  float shift_ = kLowest;
  float weight_ = 0;  // Over this lane's keys only.
  float sums_[2 * kBands * kPack] = {};
};

template <typename Card, typename T, int kSize>
__device__ void attend_to_span(const PagedAttention& job) {
  constexpr int kSummed = summed_columns(kSize);
  constexpr int kParts = kSize / kSummed;
  __shared__ float by_warp[kWarps][kHeads][kSummed + kPartialExtras];
  const int row = blockIdx.x;
  const int span = blockIdx.z / kParts;
  const int first_summed = blockIdx.z % kParts * kSummed;
  const Visible visible(job, row);
  const int first = max(visible.first, span * kSpanTokens);
  const int last = min(visible.last, (span + 1) * kSpanTokens - 1);
  if (first > last) return;

  const int blocks_each_group = divide_up(job.group, kHeads);
  const int key_head = blockIdx.y / blocks_each_group;
  const int first_head = key_head * job.group + blockIdx.y % blocks_each_group * kHeads;
  const int heads = min(kHeads, (key_head + 1) * job.group - first_head);
  const int warp = threadIdx.x / kWarp;

  // Each lane looks up one of the warp's pages, so that the loop never waits for the table.
  const int first_page = first / kPageTokens + warp;
  const int own_page = min(first_page + lane_index() * kWarps, last / kPageTokens);
  const auto looked_up = static_cast<int>(job.paged.table[row * job.paged.table_stride + own_page]);
  RunningSums<Card, T, kSize> sums(job, row, first_head + min(strip_row(0), heads - 1), key_head,
                                   first_summed);
  for (int i = 0, start = first_page * kPageTokens; start <= last; start += kWarps * kPageTokens) {
    sums.add_page(__shfl_sync(kAllLanes, looked_up, i++), first - start, last - start);
  }

  sums.finish([&](int head, int column, const Partial& partial) {
    if (head < heads) partial.write(by_warp[warp][head], column, kSummed);
  });
  __syncthreads();
  for (int i = threadIdx.x; i < heads * kSummed; i += kThreads) {
    const int head = i / kSummed;
    const int column = i % kSummed;
    if (first_summed + column >= job.head_size) continue;
    Partial whole;
#pragma unroll
    for (const auto& part : by_warp) whole.merge(Partial::read(part[head], column, kSummed));
    whole.write(partial_at(job, row, first_head + head, span), first_summed + column,
                job.head_size);
  }
}

template <typename Card, typename T, int kSize>
__global__ void __launch_bounds__(kThreads)
    span_kernel(const __grid_constant__ PagedAttention job) {
  if constexpr (kCompiledCapability >= Card::kCapability) {
    attend_to_span<Card, T, kSize>(job);
  } else {
    __trap();
  }
}

// A thread block takes a head, and a thread a column.
template <typename T>
__global__ void merge_spans_kernel(const PagedAttention job) {
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const Visible visible(job, row);
  Partial whole;
#pragma unroll 4
  for (int span = visible.first / kSpanTokens; span <= visible.last / kSpanTokens; ++span) {
    whole.merge(Partial::read(partial_at(job, row, head, span), threadIdx.x, job.head_size));
  }
  if (job.sinks.data != nullptr) {
    const auto sink = static_cast<float>(*element<T>(job.sinks, 0, head));
    whole.merge({sink * std::numbers::log2e_v<float>, 1});
  }
  *element<T>(job.output, row, head * job.head_size + threadIdx.x) =
      static_cast<T>(whole.sum / whole.weight);
}

template <typename Card, typename T>
void start_attending(const PagedAttention& job, Stream stream) {
  const int64_t rows = job.queries.rows;
  const dim3 blocks(rows, job.heads / job.group * divide_up(job.group, kHeads),
                    job.spans * divide_up(job.head_size, summed_columns(kWidestPagedHead)));
  auto kernel = span_kernel<Card, T, kWidestPagedHead>;
  if (job.head_size <= 256) kernel = span_kernel<Card, T, 256>;
  if (job.head_size <= 128) kernel = span_kernel<Card, T, 128>;
  if (job.head_size <= 64) kernel = span_kernel<Card, T, 64>;
  kernel<<<blocks, kThreads, 0, stream>>>(job);
  merge_spans_kernel<T><<<dim3(rows, job.heads), job.head_size, 0, stream>>>(job);
  check_launch("paged_attention");
}

}  // namespace

void store_in_kv_cache(const StoreInKvCache& job, Stream stream) {
  const dim3 blocks(job.keys.rows, divide_up(job.keys.columns, kThreads));
  launch("store_in_kv_cache", job.keys.type,
         [&]<typename T> { store_kernel<T><<<blocks, kThreads, 0, stream>>>(job); });
}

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
