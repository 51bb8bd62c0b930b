// What may leave the machine: a model card is uploaded, and so is W&B's config.
#pragma once

#include <string>

#include "recipe/recipe.hpp"

namespace ftune {

// An absolute path becomes its last name, or the Hub id of the model if it is in the Hub's cache.
// Anything else stays.
std::string shareable_name(const Path& path);

// The Hub id that `name` is, or whose snapshot it is; else an empty string.
std::string hub_id_of(const Path& name);

// With paths as above, and without the arguments of reward commands, which may hold secrets, or the
// logging settings.
std::string shareable_yaml(Recipe recipe);

}  // namespace ftune
