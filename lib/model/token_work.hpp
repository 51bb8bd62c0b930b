// The work of a token's forward pass, counted in weights, of which each costs it two operations.
#pragma once

#include <cstdint>

#include "model/model.hpp"

namespace ftune {

// Those of the layers, and of the experts only a token's share.
std::int64_t weights_for_a_token(const Model& meta_model);

// For the mean token of an example of this length.
std::int64_t attention_as_weights(const ModelDescription& model, std::int64_t length);

}  // namespace ftune
