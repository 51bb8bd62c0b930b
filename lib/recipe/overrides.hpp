#pragma once

#include <span>
#include <string>

#include "recipe/value.hpp"

namespace ftune::recipe {

// Writes `--a.b=v`, `--a.b v` and `--flag` into the recipe's tree; later words win. Throws
// InputError for an unknown key, a missing value or a stray word.
void apply_overrides(Value& root, std::span<const std::string> words);

}  // namespace ftune::recipe
