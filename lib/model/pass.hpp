#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "ops/kv_cache.hpp"
#include "tensor/batch.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

class BalanceLoss;

// The KV cache and the recurrent states, while generating. A pass adds its own tokens.
struct Cache {
  std::span<const ops::KvCache> pages;  // For each block.
  ops::PageTable table;
  // Whether each row is the next token of a sequence of its own. Otherwise the batch is prompts.
  bool decoding = false;
  std::span<const Tensor> states;  // For each block: see ops::RecurrentStates.
  Tensor slots;
};

// What one block leaves for those of later layers. Each of them adds to the gradient.
struct SharedTensor {
  Tensor value;
  Tensor gradient;                        // In the model's `stream_type`.
  std::optional<std::int64_t> partition;  // Where the two are. Only the layer loop sets it.
};
using SharedTensors = std::map<std::string, SharedTensor>;

// Is shown what each operation of a block gives, in either direction.
using Watch = std::function<void(std::string_view operation, const Tensor& result)>;

// One trip of a batch, or of some of its rows, through a block.
struct Pass {
  const Batch& batch;
  Tile tile{0, batch.tokens()};
  bool training = false;   // Whether dropout applies.
  bool keeps_all = false;  // Whether to save what the backward pass could compute again.
  std::int64_t tile_rows = batch.tokens();  // For blocks that can take a few rows at a time.
  const Cache* cache = nullptr;             // When generating,
  std::int64_t block = 0;                   // and whose pages to use.
  const BalanceLoss* balance = nullptr;
  bool repeats = false;  // Whether this forward pass was made before.
  SharedTensors* shared = nullptr;
  Watch watch;

  // In a backward pass, if the stream outgrows fp16; see blocks/scaled_gradient.hpp. The first is
  // from `ops::gradient_level`. The second is what this block's gradients are multiplied by, and
  // shared tensors' are not. Both are fp32 [1].
  Tensor gradient_level;
  Tensor gradient_scale;

  // In a backward pass: whether anything before the block is trained. If not, the block may leave
  // the stream's gradient as it is.
  bool wants_input_gradient = true;
  // For dropout: those of the rows that `tile` is part of.
  Tensor row_keys = batch.row_keys;

  bool decodes() const { return cache != nullptr && cache->decoding; }

  Pass on(Tile rows) const {
    Pass part = *this;
    part.tile = rows;
    return part;
  }

  void show(std::string_view operation, const Tensor& result) const {
    if (watch) watch(operation, result);
  }
};

}  // namespace ftune
