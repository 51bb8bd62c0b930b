#pragma once

#include "recipe/automodel/translation.hpp"

namespace ftune::recipe::automodel {

// The section `peft`.
void translate_adapter(Translation& recipe);

}  // namespace ftune::recipe::automodel
