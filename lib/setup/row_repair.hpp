#pragma once

#include "model/model.hpp"
#include "recipe/recipe.hpp"
#include "setup/model_source.hpp"

namespace ftune {

// Gives each row of the base's embedding that is near zero, or not finite, the direction of the
// head's row and the root mean square norm of the sound ones. Throws InputError if the run's result
// would not hold the new rows, or if the base is past repair.
void repair_embedding_rows(const Model& model, const ModelSource& source,
                           const RowRepairRecipe& settings);

}  // namespace ftune
