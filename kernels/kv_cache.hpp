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

  constexpr std::int64_t slot_of(std::int64_t row) const {
    const std::int64_t index = starts[row] + positions[row];
    return table[row * table_stride + index / kPageTokens] * kPageTokens + index % kPageTokens;
  }
};

struct StoreInKvCache {
  PagedKv paged;
  Matrix keys;
  Matrix values;
};
void store_in_kv_cache(const StoreInKvCache& job, Stream stream);

inline constexpr int kWidestPagedHead = 512;

// Some slots of some neighbouring rows, which have them in the same pages. All spans are attended
// to at once (split-KV), and then each row's are merged.
struct Span {
  std::int64_t first_row;
  std::int64_t rows;  // 0 for one that is left out.
  std::int64_t first;
  std::int64_t last;
  std::int64_t number;  // Among each of its rows' spans.
};

// A span leaves a partial result for each head: its sums, and then this many numbers more.
inline constexpr int kPartialExtras = 4;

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
  const Span* spans;
  int span_count;
  const std::int64_t* spans_of_row;  // [rows]: how many.
  int most_spans_of_row;
  float* partials;  // [rows, most_spans_of_row, heads, head_size + kPartialExtras]
};
void paged_attention(const PagedAttention& job, int capability, Stream stream);

}  // namespace ftune::kernels
