// Attention within segments, FlashAttention-style. It repeats bit for bit, backward too.
#pragma once

#include <optional>

#include "tensor/batch.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

struct Heads {
  Tensor queries;  // [tokens, heads, head_size]
  Tensor keys;     // [keys, kv_heads, head_size]
  Tensor values;   // [keys, kv_heads, head_size]
  Tensor sinks;    // Optional: [heads]. A logit that joins each softmax's sum, and has no value.
};

// A segment's last query lines up with its last key. If `keys` has sources, the keys and values
// are given with a row for each token, and the gradient of one that several segments see is a sum.
struct AttentionMask {
  const Segments& rows;
  const Segments& keys;
  double scale;
  std::optional<std::int64_t> window;  // Sliding: how many keys a query sees up to its own.
  bool causal = true;                  // Otherwise a query also sees all later keys of its segment.
  // Optional: `reach_within` runs of rows, whose queries also see their run's later keys. No run
  // leaves its segment.
  Tensor reach;

  // Whether any of these queries may see a later key. On a GPU it waits for the answer.
  bool looks_ahead(Tile queries) const;
  // Which of `key_count` keys the queries in `queries` see, if the first lines up with the key
  // `earlier`: bool [queries.rows, key_count].
  Tensor visible(const Tensor& like, Tile queries, std::int64_t earlier,
                 std::int64_t key_count) const;
};

struct AttentionOutput {
  Tensor output;       // [tokens, heads, head_size]
  Tensor log_sum_exp;  // Contiguous fp32 [tokens, heads]. Only `attention_backward` reads it.
};

// Writes `attended`. Heads lie side by side in every tensor, and rows may be any distance apart.
void attention(const Heads& heads, const AttentionMask& masking, const AttentionOutput& attended);

// Writes `gradients`, which are shaped like `heads`. That of the sinks is optional, in fp32, and
// added to.
void attention_backward(const Heads& heads, const AttentionMask& masking,
                        const AttentionOutput& attended, const Tensor& output_gradient,
                        const Heads& gradients);

// In plain ATen and fp32, on [batch, heads, length, head_size]. Sinks are shaped to broadcast over
// the queries. `mask` says which keys a query sees; without it or sinks, the usual triangle does.
Tensor attention_reference(Heads heads, std::optional<Tensor> mask, double scale);

}  // namespace ftune::ops
