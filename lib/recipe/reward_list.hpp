#pragma once

#include <set>
#include <string>
#include <vector>

#include "recipe/types.hpp"

namespace ftune::recipe {

// The value of grpo.rewards: one or more maps, each with a type and that type's keys. Every reward
// leaves with a name of its own.
Type<std::vector<RewardRecipe>> reward_list();

// The value of evaluation.metrics: the same, but it may be empty, and a `column` is by default the
// row's own reply.
Type<std::vector<RewardRecipe>> metric_list();

// A reward's mean is written under its name, on a line that has these too.
std::set<std::string> names_of_metrics();

}  // namespace ftune::recipe
