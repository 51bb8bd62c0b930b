// The choices of `ftune init` for rows with pictures.
#pragma once

#include <cstdint>
#include <string>

#include "recipe/starter.hpp"
#include "setup/model_source.hpp"

namespace ftune {

// Whether the first rows of any source have one.
bool names_pictures(const Starter& starter);

// The column of pictures that the recipe would have to name; else empty.
std::string unnamed_picture_column(const Starter& starter);

// Names it, if the model takes pictures. Returns whether it does.
bool name_picture_column(Starter& starter, const std::string& column, const ModelSource& source);

// Before the rows are loaded: bounds the pictures' tokens where the model's own settings hardly do,
// and lets prompts have `limit` tokens.
void admit_pictures(Starter& starter, const ModelSource& source, std::int64_t limit);

// Keeps a model that cuts pictures into tiles from enlarging small ones. Returns whether it chose
// that, in which case the rows must be loaded again.
bool spare_tiles(Starter& starter, const ModelSource& source, const Datasets& data);

// After `Starter::suit`: a length that cuts no example.
void hold_pictures(Starter& starter, const Datasets& data, std::int64_t limit);

}  // namespace ftune
