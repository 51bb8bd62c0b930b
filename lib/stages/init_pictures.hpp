// The choices of `ftune init` for rows with pictures.
#pragma once

#include <cstdint>

#include "recipe/starter.hpp"
#include "setup/model_source.hpp"

namespace ftune {

// Whether the first rows of any source have one.
bool names_pictures(const Starter& starter);

// Before the rows are loaded: bounds the pictures' tokens where the model's own settings hardly do,
// and lets prompts have `limit` tokens.
void admit_pictures(Starter& starter, const ModelSource& source, std::int64_t limit);

// Keeps a model that cuts pictures into tiles from enlarging small ones. Returns whether it chose
// that, in which case the rows must be loaded again.
bool spare_tiles(Starter& starter, const ModelSource& source, const Datasets& data);

// After `Starter::suit`: a length that cuts no example.
void hold_pictures(Starter& starter, const Datasets& data, std::int64_t limit);

}  // namespace ftune
