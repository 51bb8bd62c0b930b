// The work of a token's forward pass, counted in weights, of which each costs it two operations.
#pragma once

#include <cstdint>
#include <span>

#include "model/model.hpp"
#include "support/picture.hpp"

namespace ftune {

// Those of the layers, and of the experts only a token's share.
std::int64_t weights_for_a_token(const Model& meta_model);

// For the mean token of an example of this length.
std::int64_t attention_as_weights(const ModelDescription& model, std::int64_t length);

// For all the patches of these pictures together, in all of a training step's trips through the
// vision tower.
std::int64_t weights_for_pictures(const Model& model, std::span<const Picture> pictures);

// The same as a time, in the units of `cost_of`. All ranks get the same figure.
double cost_of_pictures(const Model& model, std::span<const Picture> pictures);

}  // namespace ftune
