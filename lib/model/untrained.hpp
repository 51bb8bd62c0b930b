// Tokens that pretraining never met, and that a run can't teach the model either, since it doesn't
// train their rows.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "model/model.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

// Those of `ids` that a base model only has room for, as it often has for chat tokens: an embedding
// of zeros, or a row of the head that is the same as its neighbour's, so that no hidden state can
// tell the two apart. All ranks must ask.
std::vector<std::int32_t> untrained_tokens(const Model& model, std::span<const std::int32_t> ids);

// The two ways in which transformers fills the rows that it adds to a model.
struct FreshTokens {
  std::set<std::int32_t> at_the_mean;  // Of all rows.
  // Noise that is unlike any other row. A model may have learnt to use such a row as it is.
  std::set<std::int32_t> random;
};

// Those of `ids` whose rows in `base` are still so.
FreshTokens fresh_tokens(const Model& model, const TensorFiles& base,
                         std::span<const std::int32_t> ids);

}  // namespace ftune
