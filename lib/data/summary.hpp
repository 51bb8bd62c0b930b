#pragma once

#include <string_view>

#include "data/dataset.hpp"
#include "data/notes.hpp"

namespace ftune {

// Notes the set's size, lengths and share of targets, and examples that repeat. `section` is the
// recipe's key for it, and `origin` what it came from, as in "chat rows".
void summarize(std::string_view section, const Dataset& dataset, std::string_view origin,
               Notes& notes);

// Warns of validation examples whose ids are also those of a training example.
void check_overlap(const Dataset& train, const Dataset& validation, Notes& notes);

}  // namespace ftune
