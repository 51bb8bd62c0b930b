// Causal attention within segments. It repeats bit for bit, backward too.
#pragma once

#include <optional>

#include "tensor/batch.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

struct Heads {
  Tensor queries;  // [tokens, heads, head_size]
  Tensor keys;     // [keys, kv_heads, head_size]
  Tensor values;   // [keys, kv_heads, head_size]
};

// A segment's last query lines up with its last key.
struct Visibility {
  const Segments& rows;
  const Segments& keys;
  double scale;
  std::optional<std::int64_t> window;  // How many keys a query sees, its own included.
};

struct Attended {
  Tensor output;           // [tokens, heads, head_size]
  Tensor log_normalizers;  // For the kernel's backward pass; the reference leaves it undefined.
};

Attended attention(const Heads& heads, const Visibility& visibility);

// Returns the gradients of `heads`.
Heads attention_backward(const Heads& heads, const Visibility& visibility, const Attended& attended,
                         const Tensor& output_gradient);

}  // namespace ftune::ops
