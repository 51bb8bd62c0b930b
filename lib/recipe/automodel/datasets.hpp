#pragma once

#include "recipe/automodel/translation.hpp"

namespace ftune::recipe::automodel {

// The sections `dataset` and `validation_dataset`, and their loaders.
void translate_datasets(Translation& recipe);

}  // namespace ftune::recipe::automodel
