// The files of other trainers, which ftune recognises but doesn't run.
#pragma once

#include "recipe/value.hpp"

namespace ftune::recipe {

// Throws InputError, with the way to a recipe, if the tree is Axolotl's, LLaMA-Factory's or TRL's.
void refuse_foreign_file(const Value& root);

}  // namespace ftune::recipe
