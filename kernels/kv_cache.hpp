#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

inline constexpr int kPageTokens = 16;

// ops/kv_cache.hpp says what the parts mean.
struct PagedKv {
  Matrix keys;  // [slots, kv_heads · head_size]
  Matrix values;
  const std::int64_t* table;
  std::int64_t table_stride;
  const std::int64_t* starts;
  const std::int64_t* positions;
};

struct StoreInKvCache {
  PagedKv paged;
  Matrix keys;
  Matrix values;
};
void store_in_kv_cache(const StoreInKvCache& job, Stream stream);

inline constexpr int kWidestPagedHead = 512;

// A sequence's slots are cut into spans of this many, which are attended to at once (split-KV).
inline constexpr int kSpanTokens = 256;

// A span leaves a partial result for each head: its sums, and then this many numbers more.
inline constexpr int kPartialExtras = 2;

struct PagedAttention {
  PagedKv paged;
  Matrix queries;  // [rows, heads · head_size], in bf16 or fp16.
  Matrix output;
  int heads;
  int group;      // Heads for each key head.
  int head_size;  // In whole packs.
  int window;
  float scale;
  Matrix sinks;  // Optional: [1, heads].
  int spans;
  float* partials;  // [rows, heads, spans, head_size + kPartialExtras]
};
void paged_attention(const PagedAttention& job, int capability, Stream stream);

}  // namespace ftune::kernels
