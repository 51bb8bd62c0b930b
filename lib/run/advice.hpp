// What a run that ends without a result says, and the commands that go on from there.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "recipe/recipe.hpp"
#include "report/run_files.hpp"

namespace ftune {

std::string resume_command(const RunFiles& run);

// The guard gave up, and the weights, which are in `checkpoint`, are sound.
std::string advice_on_examples(const Recipe& recipe, const RunFiles& run, const Path& checkpoint);

// The guard gave up, and the weights are at fault. `sound` is the last checkpoint from before that:
// the run folder's newest, or the one that the run branched from.
std::string advice_on_weights(const Recipe& recipe, const RunFiles& run,
                              const std::optional<Path>& sound);

}  // namespace ftune
