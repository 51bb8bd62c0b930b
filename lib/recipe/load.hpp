// Recipes from and to text.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/recipe.hpp"
#include "support/files.hpp"

namespace ftune {

// Reads a YAML recipe, ours or NeMo Automodel's, applies the command line's words (`--a.b=v`,
// `--a.b v`, `--flag`), checks it, and finds its inputs. Throws InputError with the place of the
// first mistake. With an empty `file`, the words are the whole recipe. A command that trains names
// its `objective`, whose section is then switched on, and any other's refused.
Recipe load_recipe(const Path& file, std::span<const std::string> overrides = {},
                   std::string_view objective = "");

// Both read what `to_yaml` wrote. The first is to run it again, as `load_recipe` is. The second is
// to learn what a run did, and its inputs need not exist any more. The file may be anyone's, so a
// `${NAME}` or a `~` in it is only text; those of the overrides expand.
Recipe load_recorded_recipe(const Path& file, std::span<const std::string> overrides);
Recipe read_recorded_recipe(const Path& file);

// Every value as resolved. It loads back to an equal recipe from any working directory.
std::string to_yaml(const Recipe& recipe);

struct RecipeChange {
  std::string key;  // Dotted. A section that is switched on or off counts as one key.
  std::string before;
  std::string after;
};
std::vector<RecipeChange> differences(const Recipe& before, const Recipe& after);

// Every key with its values, default and meaning, for --help.
std::string recipe_help();

// The same as Markdown tables, for docs/recipes.md.
std::string recipe_reference();

// The same as a JSON Schema, for editors.
std::string recipe_json_schema();

}  // namespace ftune
