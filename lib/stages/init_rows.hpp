// The choices of `ftune init` that follow from what the rows hold.
#pragma once

#include "recipe/starter.hpp"
#include "setup/model_source.hpp"

namespace ftune {

// Names the columns of a table that has no header. Unless the user has said what to learn, it then
// chooses the objective for rows that judge their replies, or sets a classifier up.
void suit_rows(Starter& starter, const ModelSource& source);

// Has a classifier's accuracy measured. `data` is what the recipe so far gave.
void suit_evaluation(Starter& starter, const Datasets& data);

}  // namespace ftune
