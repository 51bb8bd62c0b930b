#pragma once

#include <cstdint>
#include <vector>

#include "model/pass.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// The residual stream, whose value is `residual + branch`. A block leaves its branch unadded, so
// that the next norm can add it on the same trip through memory. Both are [tokens, width].
struct Stream {
  Tensor residual;
  Tensor branch;
};

// What a block's backward pass needs from its forward pass. Only the block knows what is in it.
using Saved = std::vector<Tensor>;

// In elements of the compute type for each token.
struct BlockFootprint {
  std::int64_t saved = 0;
  std::int64_t working = 0;
};

// One residual branch: a norm, and what follows it. A block holds no state between calls, and
// there is no autograd graph: the engine decides what is kept, and calls `backward` itself.
class Block {
 public:
  virtual ~Block() = default;

  virtual Saved forward(Stream& stream, const Pass& pass) const = 0;

  // Turns the stream's gradient after this block into its gradient before it, in place, and adds to
  // the parameters' gradients. `gradient` has at least `gradient_margin()` spare columns.
  virtual void backward(const Saved& saved, const Activations& gradient,
                        const Pass& pass) const = 0;

  virtual std::int64_t gradient_margin() const = 0;
  virtual BlockFootprint footprint() const = 0;
};

}  // namespace ftune
