#pragma once

#include <string>
#include <vector>

#include "planner/planner.hpp"

namespace ftune {

// "the GPU", or "cuda:1" if it is one of several.
std::string holder(const Setup& setup, const Target& target, bool several);

// For a run that none of `planners` can fit. Throws InputError with the need, the budget, and
// changes that were tried and do fit.
[[noreturn]] void refuse(const Setup& setup, const std::vector<Planner>& planners);

}  // namespace ftune
