#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "recipe/recipe.hpp"

namespace ftune {

// (R − the group's mean) / (σ + 1e-4), for groups of `group_size` neighbours. A completion without
// a reward is left out of the statistics. It gets exactly 0, as do all of a group of equal rewards.
std::vector<double> advantages(std::span<const std::optional<double>> rewards,
                               std::int64_t group_size, ScaleRewards scaling);

// Of those that there are. NaN if there are none.
double mean_of(std::span<const std::optional<double>> values);

}  // namespace ftune
