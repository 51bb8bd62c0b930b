#pragma once

#include <optional>
#include <vector>

#include "model/model.hpp"
#include "weights/folder.hpp"

namespace ftune {

// Whether the head is still the embedding once the adapters are added in.
bool stays_tied(const Model& model);

// The weights of a model with no adapters that computes what `model` does, in `type`. Each is
// summed in fp32 and rounded once, when it is asked for. Without a type, none is rounded at all.
std::vector<OutputTensor> merged_weights(const Model& model,
                                         std::optional<at::ScalarType> type = {});

}  // namespace ftune
