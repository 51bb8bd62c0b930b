// From a recipe's `device` and `distributed` to ranks that are ready to work.
#pragma once

#include <functional>
#include <memory>

#include "parallel/job.hpp"
#include "recipe/recipe.hpp"
#include "setup/setup.hpp"

namespace ftune {

// Starts any ranks that are missing, and opens this one's device, or the first of its devices.
at::TensorOptions start_ranks(Job& job, const Recipe& recipe);

// Calls `make` on rank 0 first, so that the others find downloads and caches done.
std::unique_ptr<const Setup> set_up(const World& world, const std::function<Setup()>& make);

}  // namespace ftune
