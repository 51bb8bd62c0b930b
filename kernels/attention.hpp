// FlashAttention-style attention within packed segments (varlen), in bf16 or fp16.
// kernels/attention/ has the kernels.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// A head's size is a multiple of kPack, and at most this.
inline constexpr int kWidestAttentionHead = 512;

// A sliding window that hides nothing.
inline constexpr int kWidestWindow = 1 << 30;

// So few keys can't fill a card with the work of their gradients, unless each head of a group gets
// its own copy of those.
inline constexpr std::int64_t kFewKeys = 2048;

constexpr std::int64_t attention_schedule_size(std::int64_t keys) { return 4 + 2 * keys; }

struct Attention {
  Matrix queries;      // [tokens, heads · head_size]
  Matrix keys;         // [keys, heads / group · head_size]
  Matrix values;       // Like `keys`.
  Matrix output;       // Like `queries`.
  float* log_sum_exp;  // [tokens, heads]: the log-sum-exp, to base 2.
  // [segments + 1] each. A segment's last query lines up with its last key.
  const std::int32_t* row_starts;
  const std::int32_t* key_starts;
  int segments;
  int heads;
  int group;  // How many neighbouring heads share their keys and values (GQA).
  int head_size;
  int window;              // How many keys a query sees up to its own.
  float scale;             // Positive.
  Matrix sinks;            // Optional: [1, heads], a logit that joins the sum of each softmax.
  std::int32_t* schedule;  // Scratch: [attention_schedule_size(keys)].
  // Optional: [tokens, 2]. Each row is in a run of rows that all see one another, and this is how
  // many of those come before it and after it. No run leaves its segment.
  const std::int32_t* reach = nullptr;
  bool causal = true;  // Otherwise each segment's rows are one run.
  int summed = group;  // How many heads add to one gradient of keys. Only kernels change it.

  bool looks_ahead() const { return !causal || reach != nullptr; }
  // Whether its pieces are all alike, but for the last, and so need no list.
  constexpr bool is_regular() const { return !causal && segments == 1; }
};

// `capability` picks the kernels: 75 for Turing's, which take only fp16, and so on. It may be lower
// than the card's own.
void attention(const Attention& job, int capability, Stream stream);

struct AttentionBackward : Attention {
  Matrix output_gradient;
  Matrix query_gradient;
  Matrix key_gradient;
  Matrix value_gradient;
  Matrix sink_gradient;         // Optional, in fp32, and added to.
  float* statistics = nullptr;  // Scratch: [heads, 2, tokens].
  Matrix by_head;  // Scratch, unless `group` is 1: [min(keys, kFewKeys), 2 · heads · head_size].
};
void attention_backward(const AttentionBackward& job, int capability, Stream stream);

}  // namespace ftune::kernels
