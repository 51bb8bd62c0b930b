#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/pass.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// The residual stream, whose value is `residual + branch`. A block leaves its branch unadded, so
// that the next norm can add it on the same trip through memory. Both are [tokens, width], in the
// model's `stream_type`.
struct Stream {
  Tensor residual;
  Tensor branch;  // Undefined for none.
};

// What a block's backward pass needs from its forward pass. The first is the block's input; only
// the block knows what the others are. Any can be undefined.
using Saved = std::vector<Tensor>;

// Of what a block's forward pass left in the stream. Mostly these are the same memory, so a block
// must be done with some rows of the first before it adds to those of the second.
struct Gradients {
  Activations branch;  // With at least `gradient_margin()` spare columns.
  Tensor stream;
};

// What a block keeps of each sequence while decoding. The rollout engine makes room for it.
struct CacheShape {
  std::int64_t kv_heads = 0;  // For each token, in the paged KV cache.
  std::int64_t head_size = 0;
  std::int64_t state_elements = 0;  // In fp32: a recurrent state, whatever the length.
};

// Names in `Pass::shared`. The engine keeps such a tensor from the forward pass that leaves it to
// that block's backward pass, and brings it to each reader's device. A repeated pass leaves none.
struct Sharing {
  std::vector<std::string> reads;
  std::vector<std::string> leaves;
};

// One residual branch: a norm, and what follows it. A block holds no state between calls, and
// there is no autograd graph: the engine decides what is kept, and calls `backward` itself.
class Block {
 public:
  virtual ~Block() = default;

  virtual Saved forward(Stream& stream, const Pass& pass) const = 0;

  // Turns the stream's gradient after this block into its gradient before it, in place, and adds to
  // the parameters' gradients. The result is the same to the bit whether or not the forward pass
  // kept all.
  virtual void backward(Saved saved, const Gradients& gradients, const Pass& pass) const = 0;

  virtual CacheShape cache_shape() const = 0;
  virtual Sharing sharing() const { return {}; }
  virtual std::int64_t gradient_margin() const = 0;

  // Whether `backward` can do with the input alone.
  virtual bool needs_only_input() const = 0;
  // Whether its passes meet the terms of tensor/graph.hpp.
  virtual bool can_be_captured() const { return true; }
};

}  // namespace ftune
