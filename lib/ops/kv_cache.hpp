// The paged KV cache: keys and values of earlier tokens, in pages of kernels::kPageTokens slots.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/kv_cache.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// Both are contiguous [slots, kv_heads, head_size].
struct KvCache {
  Tensor keys;
  Tensor values;
};

// For each row of a batch, where its sequence lies. Counting slots through its pages in the order
// listed, the token at position p has slot `start + p`. Sequences may share pages.
struct PageTable {
  Tensor pages;   // int64 [rows, most pages]
  Tensor starts;  // int64 [rows]
  Tensor spans;   // For `paged_attention`: see ops/spans.hpp.
};

struct PagedKv {
  KvCache pages;
  PageTable table;
  Tensor positions;  // int64 [rows]
};

kernels::PagedKv for_kernel(const PagedKv& paged);

// Puts each row of `keys` and `values`, [rows, kv_heads, head_size], in its position's slot.
void store_in_kv_cache(const Tensor& keys, const Tensor& values, const PagedKv& paged);

// Each row attends to its sequence up to its own position, or to the last `window` tokens of that.
// Other slots may hold anything. `queries` and `output` are [rows, heads, head_size]. For `sinks`,
// see ops/attention.hpp.
void paged_attention(const Tensor& queries, const PagedKv& paged, double scale,
                     std::optional<std::int64_t> window, const Tensor& output,
                     const Tensor& sinks = {});

}  // namespace ftune::ops
