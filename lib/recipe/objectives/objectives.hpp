// The objectives' own sections of a recipe, and what each means for the other sections.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/objectives/declaration.hpp"
#include "recipe/schema.hpp"

namespace ftune::recipe {

// Where a section's key was written, as in "recipe.yaml:7".
using PlaceOf = std::function<std::string(std::string_view section, std::string_view key)>;

struct IdleKey {
  std::string_view section;
  std::string_view name;
  std::string_view reason;  // Completes "has no effect, since ...".
};

// The functions are for a recipe that has the section, and whose keys have all been read.
struct ObjectiveKeys {
  Section section;
  ObjectiveDeclaration (*declare)(const Recipe&);
  // Resolves what follows for other keys, and throws InputError where they disagree.
  void (*settle)(Recipe&, const PlaceOf&);
  std::vector<IdleKey> (*idle_keys)(const Recipe&) = nullptr;
};

ObjectiveKeys grpo_keys();
ObjectiveKeys dpo_keys();
ObjectiveKeys kto_keys();
ObjectiveKeys distill_keys();

// For objectives that judge whole replies: refuses a format, and targets other than the reply's.
void require_judged_replies(const Recipe& recipe, const PlaceOf& place);

// All but SFT, which has no section.
const std::vector<ObjectiveKeys>& objectives();
const ObjectiveKeys* find_objective(std::string_view name);

// Those of the recipe's objective. The first also refuses the sections of two objectives.
void settle_objective(Recipe& recipe, const PlaceOf& place);
std::vector<IdleKey> idle_in_objective(const Recipe& recipe);

}  // namespace ftune::recipe
