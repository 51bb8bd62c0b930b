#pragma once

#include <string>
#include <vector>

#include "planner/memory_plan.hpp"
#include "recipe/recipe.hpp"

namespace ftune {

// What a recipe is planned for, by a command that doesn't train.
struct Destination {
  at::ScalarType type = at::kBFloat16;
  std::vector<Target> targets;
  std::string device;  // "the CPU (2 threads) in fp32"
};

// With a budget, a machine that has no GPU plans for GPUs of that size.
Destination destination_of(const Recipe& recipe);

}  // namespace ftune
