#pragma once

#include <cstdint>

#include "recipe/recipe.hpp"

namespace ftune {

// The rate of update `step`, counted from 1, on the curves of transformers' Trainer. As there,
// the first update of a warm-up has a rate of 0, unless `start_lr` is set.
double learning_rate(const Recipe& recipe, std::int64_t step, std::int64_t total_steps);

}  // namespace ftune
