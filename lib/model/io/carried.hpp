// The weights that take no part in training, such as a vision tower's, on their way to an export.
#pragma once

#include <optional>
#include <vector>

#include "model/description.hpp"
#include "model/io/stored_adapter.hpp"
#include "weights/folder.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

// Each as `base` stores it. One that is quantized, or that `adapter` has an update for, is in
// `type` instead, with that update added. Throws InputError if the adapter has one for no such
// weight.
std::vector<OutputTensor> carried_weights(const ModelDescription& model, TensorFiles base,
                                          const std::optional<StoredAdapter>& adapter,
                                          at::ScalarType type);

}  // namespace ftune
