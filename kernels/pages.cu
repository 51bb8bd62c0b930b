// Attention of one new token for each sequence, over keys and values that lie in pages.
//
// A block takes one span of a sequence's slots, one key head, and up to four of the query heads
// that share it, so a key is read once for all four. A few neighbouring lanes hold a head, a pack
// each, and keep a running softmax over their own keys. Lanes, then warps, then spans are merged in
// a fixed order, which depends on that sequence alone. Slots that a query doesn't see are never
// read. Memory bandwidth is the bound, and a shared prompt comes from the L2 cache.
#include <numbers>

#include "kernels/device.cuh"
#include "kernels/pages.hpp"

namespace ftune::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kHeads = 4;
constexpr int kKeysInFlight = 4;
constexpr int kSpanPages = kSpanTokens / kPageTokens;

// Finite, so that a lane that has seen nothing yet gets weights of 0 rather than NaN.
constexpr float kLowest = -3e38F;

template <typename T>
__global__ void store_kernel(const StoreInPages job) {
  const Paged& paged = job.paged;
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
  __device__ Visible(const AttendToPages& job, int row) {
    const auto start = static_cast<int>(job.paged.starts[row]);
    last = start + static_cast<int>(job.paged.positions[row]);
    first = max(start, last - job.window + 1);
  }

  int first;
  int last;
};

__device__ float* partial_at(const AttendToPages& job, int64_t row, int head, int span) {
  return job.partials +
         ((row * job.heads + head) * job.spans + span) * (job.head_size + kPartialExtras);
}

// Part of a softmax-weighted sum, for one column. Weights are 2^(score − shift).
struct Partial {
  float shift = kLowest;
  float weight = 0;
  float sum = 0;

  __device__ void merge(const Partial& other) {
    const float highest = fmaxf(shift, other.shift);
    const float own_share = exp2f(shift - highest);
    const float other_share = exp2f(other.shift - highest);
    *this = {highest, weight * own_share + other.weight * other_share,
             sum * own_share + other.sum * other_share};
  }
};

// The same for a pack of columns.
struct RunningSum {
  float shift;
  float weight;
  Pack sums;

  __device__ void raise_shift(float highest) {
    const float share = exp2f(shift - highest);
    shift = highest;
    weight *= share;
    sums = make_pack([&](int i) { return sums[i] * share; });
  }

  __device__ void add(float score, const Pack& value) {
    const float share = exp2f(score - shift);
    weight += share;
    sums = make_pack([&](int i) { return sums[i] + share * value[i]; });
  }

  // With the lanes that hold the same columns for other keys.
  template <int kLanes>
  __device__ void merge_across_warp() {
#pragma unroll
    for (int distance = kLanes; distance < kWarp; distance *= 2) {
      const auto other = [&](float own) { return __shfl_xor_sync(kAllLanes, own, distance); };
      raise_shift(fmaxf(shift, other(shift)));
      weight += other(weight);
      sums = make_pack([&](int i) { return sums[i] + other(sums[i]); });
    }
  }
};

template <typename T>
__device__ Pack widen(const StoredPack<T>& stored) {
  return make_pack([&](int i) { return static_cast<float>(stored.values[i]); });
}

// kLanes lanes hold a head. Those past its end repeat its last pack, with a query of zeros.
template <typename T, int kLanes>
__global__ void __launch_bounds__(kThreads) span_kernel(const AttendToPages job) {
  constexpr int kKeysAbreast = kThreads / kLanes;
  __shared__ int pages[kSpanPages];
  __shared__ RunningSum by_warp[kWarps][kHeads][kLanes];

  const int row = blockIdx.x;
  const int span = blockIdx.z;
  const Visible visible(job, row);
  const int first = max(visible.first, span * kSpanTokens);
  const int last = min(visible.last, (span + 1) * kSpanTokens - 1);
  if (first > last) return;
  if (const int page = span * kSpanPages + threadIdx.x; page <= last / kPageTokens) {
    pages[threadIdx.x] = static_cast<int>(job.paged.table[row * job.paged.table_stride + page]);
  }

  const int blocks_each_group = divide_up(job.group, kHeads);
  const int key_head = blockIdx.y / blocks_each_group;
  const int first_head = key_head * job.group + blockIdx.y % blocks_each_group * kHeads;
  const int heads = min(kHeads, (key_head + 1) * job.group - first_head);
  const int lane = threadIdx.x % kLanes;
  const int offset = min(lane * kPack, job.head_size - kPack);
  const float scale = lane * kPack < job.head_size ? job.scale * std::numbers::log2e_v<float> : 0;
  Pack queries[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const int head = first_head + min(h, heads - 1);
    const Pack query = load<T>(job.queries, row, head * job.head_size + offset);
    queries[h] = make_pack([&](int i) { return query[i] * scale; });
  }
  __syncthreads();

  RunningSum running[kHeads];
#pragma unroll
  for (RunningSum& sum : running) sum = {kLowest};
  for (int base = first; base <= last; base += kKeysAbreast * kKeysInFlight) {
    const int own = base + threadIdx.x / kLanes;
    StoredPack<T> keys[kKeysInFlight];
    StoredPack<T> values[kKeysInFlight];
#pragma unroll
    for (int k = 0; k < kKeysInFlight; ++k) {
      const unsigned index = min(own + k * kKeysAbreast, last);
      const int64_t slot =
          pages[index / kPageTokens % kSpanPages] * kPageTokens + index % kPageTokens;
      const int column = key_head * job.head_size + offset;
      copy_pack<T>(&keys[k], element<T>(job.paged.keys, slot, column));
      copy_pack<T>(&values[k], element<T>(job.paged.values, slot, column));
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      float scores[kKeysInFlight];
      float highest = running[h].shift;
#pragma unroll
      for (int k = 0; k < kKeysInFlight; ++k) {
        const float score = lane_sum(dot(queries[h], widen(keys[k])), kLanes);
        scores[k] = own + k * kKeysAbreast <= last ? score : -INFINITY;
        highest = fmaxf(highest, scores[k]);
      }
      running[h].raise_shift(highest);
#pragma unroll
      for (int k = 0; k < kKeysInFlight; ++k) running[h].add(scores[k], widen(values[k]));
    }
  }

#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    running[h].template merge_across_warp<kLanes>();
    if (threadIdx.x % kWarp < kLanes) by_warp[threadIdx.x / kWarp][h][lane] = running[h];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < heads * job.head_size; i += kThreads) {
    const int h = i / job.head_size;
    const int column = i % job.head_size;
    Partial whole;
#pragma unroll
    for (const auto& warp : by_warp) {
      const RunningSum& part = warp[h][column / kPack];
      whole.merge({part.shift, part.weight, part.sums[column % kPack]});
    }
    float* const partial = partial_at(job, row, first_head + h, span);
    partial[column] = whole.sum;
    if (column == 0) {
      partial[job.head_size] = whole.shift;
      partial[job.head_size + 1] = whole.weight;
    }
  }
}

// A block takes a head, and a thread a column.
template <typename T>
__global__ void merge_spans_kernel(const AttendToPages job) {
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const Visible visible(job, row);
  Partial whole;
#pragma unroll 4
  for (int span = visible.first / kSpanTokens; span <= visible.last / kSpanTokens; ++span) {
    const float* const partial = partial_at(job, row, head, span);
    whole.merge({partial[job.head_size], partial[job.head_size + 1], partial[threadIdx.x]});
  }
  *element<T>(job.output, row, head * job.head_size + threadIdx.x) =
      static_cast<T>(whole.sum / whole.weight);
}

}  // namespace

void store_in_pages(const StoreInPages& job, Stream stream) {
  const dim3 blocks(job.keys.rows, divide_up(job.keys.columns, kThreads));
  launch("store_in_pages", job.keys.type,
         [&]<typename T> { store_kernel<T><<<blocks, kThreads, 0, stream>>>(job); });
}

void attend_to_pages(const AttendToPages& job, Stream stream) {
  const int64_t rows = job.queries.rows;
  const dim3 blocks(rows, job.heads / job.group * divide_up(job.group, kHeads), job.spans);
  launch("attend_to_pages", job.queries.type, [&]<typename T> {
    auto kernel = span_kernel<T, kWidestPagedHead / kPack>;
    if (job.head_size <= 128) kernel = span_kernel<T, 128 / kPack>;
    if (job.head_size <= 64) kernel = span_kernel<T, 64 / kPack>;
    kernel<<<blocks, kThreads, 0, stream>>>(job);
    merge_spans_kernel<T><<<dim3(rows, job.heads), job.head_size, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels
