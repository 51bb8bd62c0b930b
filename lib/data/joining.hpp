// The prepared sources of a data set as one.
#pragma once

#include <span>
#include <string_view>

#include "data/prepare.hpp"

namespace ftune {

// Their examples follow each other. Throws InputError if they went through different chat
// templates, since a model has one.
PreparedSet join_sources(std::span<const PreparedSet> sets, std::string_view section);

// The template's arguments that follow from the replies: generation must think if they did, and
// must not if none did.
Json decide_thinking(const PreparedSet& set, std::string_view section, Notes& notes);

// Notes how much of an epoch each of the recipe's sources is.
void summarize_mixture(const Recipe& recipe, const Dataset& train, Notes& notes);

}  // namespace ftune
