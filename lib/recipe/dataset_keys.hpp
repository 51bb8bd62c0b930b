// The sections dataset and validation_dataset.
#pragma once

#include "recipe/objectives/objectives.hpp"
#include "recipe/schema.hpp"

namespace ftune::recipe {

Section dataset_section();
Section validation_section();

// Has the objective check and settle each source, as it has the section that lists them.
void settle_sources(Recipe& recipe, const PlaceOf& place);

// Whether a slice_seed is set, but for no rows that are sliced.
bool has_idle_slice_seed(const Recipe& recipe);

}  // namespace ftune::recipe
