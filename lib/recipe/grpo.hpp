// The grpo section, and what it means for the rest of a recipe.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/schema.hpp"

namespace ftune::recipe {

Section grpo_section();

// Where a section's key was written, as in "recipe.yaml:7".
using PlaceOf = std::function<std::string(std::string_view section, std::string_view key)>;

// For a recipe whose keys have all been read, with or without the section. Throws InputError where
// they disagree, and makes GRPO drop what would be truncated.
void settle_grpo(Recipe& recipe, const PlaceOf& place);

struct IdleKey {
  std::string_view section;
  std::string_view name;
  std::string_view reason;  // Completes "has no effect, since ...".
};
std::vector<IdleKey> idle_in_grpo(const Recipe& recipe);

}  // namespace ftune::recipe
