// The record of the rewards and tools that this account has run, in FTUNE_CACHE. A checkpoint may
// be anyone's, so its recipe may start only those.
//
// A program is known by its interpreter, its function, its words before their variables are read,
// and the contents of the files that they name.
#pragma once

#include <span>
#include <vector>

#include "recipe/recipe.hpp"

namespace ftune {

// Throws InputError, which names each program and --trust_code, unless this account has run all
// that are listed. Starts nothing.
void require_trusted(std::span<const RewardRecipe> listed,
                     std::span<const ProgramRecipe> tools = {});

// Whether this account has run them all.
bool is_trusted(std::span<const ProgramRecipe> programs);

// Notes that this account runs the program, if there is one. Only warns if it can't.
void record_as_trusted(const ProgramRecipe& program);

// The files that the program names, its interpreter included, as absolute paths. Throws
// InputError for a variable that is not set.
std::vector<Path> program_files(const ProgramRecipe& program);

}  // namespace ftune
