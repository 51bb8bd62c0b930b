// The migration from version 1 of the checkpoint format. Its run.json differs, and its recipe has
// fewer keys.
#pragma once

#include "recipe/recipe.hpp"
#include "support/json.hpp"

namespace ftune {

// The checkpoint's run.json as version 2 has it, with a null `position`.
Json record_from_format_1(const Path& checkpoint);

// The recipe of a checkpoint of any version. In version 1, all weights had their state in fp32.
Recipe recipe_of_checkpoint(const Path& checkpoint);

}  // namespace ftune
