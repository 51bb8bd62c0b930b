#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/model.hpp"

namespace ftune {

// Those of `ids` that pretraining never met, and that this run can't teach the model either. A base
// model often has such chat tokens: an embedding of zeros, or a row of the head that is the same as
// its neighbour's, so that no hidden state can tell the two apart. All ranks must ask.
std::vector<std::int32_t> untrained_tokens(const Model& model, std::span<const std::int32_t> ids);

}  // namespace ftune
