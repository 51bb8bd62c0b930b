#pragma once

#include "recipe/automodel/translation.hpp"

namespace ftune::recipe::automodel {

// The batch sizes of `step_scheduler`, and `packed_sequence`, which changes what they count. Comes
// after the data sets, whose length it may lower.
void translate_batches(Translation& recipe);

}  // namespace ftune::recipe::automodel
