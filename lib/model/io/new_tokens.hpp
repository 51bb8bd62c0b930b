#pragma once

#include <span>

#include "model/model.hpp"
#include "model/new_token.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

// After `load_base`: gives each token, in the embedding and in the head, the mean of the rows that
// `base` has for its pieces.
void start_new_tokens(const Model& model, const TensorFiles& base,
                      std::span<const NewToken> tokens);

}  // namespace ftune
