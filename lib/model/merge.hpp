#pragma once

#include <vector>

#include "model/model.hpp"
#include "weights/folder.hpp"

namespace ftune {

// The weights of a model with no adapters that computes what `model` does, in `type`. Each is
// summed in fp32 and rounded once, when it is asked for.
std::vector<OutputTensor> merged_weights(const Model& model, at::ScalarType type);

}  // namespace ftune
