// The mean loss of some examples' targets: cross-entropy, or with a teacher the divergence from it.
// It is their sum, divided once by their count, so it doesn't depend on how a step is cut.
#pragma once

#include <vector>

#include "objectives/examples.hpp"
#include "objectives/objective.hpp"

namespace ftune {

StepLoss accumulate_token_loss(const Examples& examples, const Engine& engine, const Step& step);

std::vector<Fault> find_token_faults(const Examples& examples, const Engine& engine,
                                     const Step& step);

// Without gradients, and on every rank.
double summed_token_loss(const Examples& examples, const Engine& engine);

}  // namespace ftune
