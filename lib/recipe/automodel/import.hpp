// NeMo Automodel's SFT recipes, as ftune's. Nothing outside this folder knows their keys.
#pragma once

#include <span>

#include "recipe/overrides.hpp"
#include "recipe/value.hpp"

namespace ftune::recipe::automodel {

// Whether the tree names Python classes, as only Automodel's recipes do.
bool is_recipe(const Value& root);

// The tree in ftune's keys, with Automodel's defaults spelled out. `overrides` may use either's
// keys. Logs what became of each key, and throws InputError with all that can't be honoured.
Value import_recipe(Value root, std::span<const Override> overrides);

}  // namespace ftune::recipe::automodel
