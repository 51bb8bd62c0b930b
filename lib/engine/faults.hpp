// Finding out why the guard refused a step.
#pragma once

#include <optional>
#include <string>

#include "engine/engine.hpp"

namespace ftune {

// Runs the batch forward and backward, and names the first operation whose result isn't finite, as
// in "model.layers.3.mlp, activation (backward)". Leaves the gradients zero. `observer` is called
// before each result is looked at. All ranks must ask, of the same batch.
std::optional<std::string> find_fault(const Engine& engine, const Batch& batch,
                                      const ops::TokenGradients& gradients,
                                      const Observer& observer = {});

}  // namespace ftune
