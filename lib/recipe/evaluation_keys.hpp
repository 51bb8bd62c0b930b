// The evaluation section.
#pragma once

#include <vector>

#include "recipe/objectives/objectives.hpp"
#include "recipe/schema.hpp"

namespace ftune::recipe {

Section evaluation_section();

// Throws InputError where the section disagrees with the rest of the recipe.
void check_evaluation(const Recipe& recipe, const PlaceOf& place);
std::vector<IdleKey> idle_in_evaluation(const Recipe& recipe);

}  // namespace ftune::recipe
