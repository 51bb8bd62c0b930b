// The values of grpo.tools, grpo.environment and grpo.derived_columns.
#pragma once

#include <vector>

#include "recipe/types.hpp"

namespace ftune::recipe {

Type<std::vector<ProgramRecipe>> tool_list();
Type<ProgramRecipe> environment_program();
Type<std::vector<DerivedColumn>> derived_column_list();

}  // namespace ftune::recipe
